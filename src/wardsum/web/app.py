"""A role's pages as a web application. All but the login page and the assets need a session."""

import hashlib
import logging
import re
import secrets
import sqlite3
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from wardsum.data.schema import MAX_COLUMNS
from wardsum.errors import WardsumError
from wardsum.protocol.party import Party
from wardsum.web.guard import Guard
from wardsum.web.logins import SHORTEST_PASSWORD, Logins
from wardsum.web.pages import FORM_BYTES, Action, Console, Page, PageError, Redirect, Reply, Visit
from wardsum.web.rendering import environment
from wardsum.web.sessions import Session, Sessions

MOST_FILES = 200

log = logging.getLogger("wardsum.web")

_LOST = "Your login had ended, so what you sent was not done."

_Own = Callable[[Request, Session, Visit], Reply]


class App:
    def __init__(self, console: Console[Any], party: Party, secure: bool) -> None:
        self._console, self._card, self._secure = console, party.card, secure
        self._sessions, self._templates = Sessions(Logins(party.home)), environment(console.package)
        # A browser shares cookies among a host's ports, where other parties' consoles may be.
        self._cookie = f"wardsum-{hashlib.sha256(party.card.email.encode()).hexdigest()[:12]}"

    def guarded(self, hosts: Collection[str]) -> ASGIApp:
        routes = [
            Route("/login", self._login, methods=["GET", "POST"]),
            Mount("/static", StaticFiles(packages=[("wardsum.web", "static")])),
            self._private("POST", "/logout", self._logout),
            self._private("GET", "/password", lambda *_: _password_page()),
            self._private("POST", "/password", self._change_password),
            *(
                self._private(a.method, a.path, partial(self._act, a), a.most_bytes)
                for a in self._console.actions
            ),
            self._private("GET", "/frame", _frame),
            self._private("GET", "/{path:path}", self._elsewhere),
        ]
        return Guard(Starlette(routes=routes), hosts)

    def _private(self, method: str, path: str, own: _Own, most_bytes: int = FORM_BYTES) -> Route:
        async def endpoint(request: Request) -> Response:
            token, active = request.cookies.get(self._cookie, ""), _is_active(request)
            if not (session := self._sessions.find(token, active=active)):
                back = {"next": self._page_of(request.url.path)}
                if method == "POST" and own != self._logout:
                    back["lost"] = "yes"
                return RedirectResponse(f"/login?{urlencode(back)}", 303)

            def reply(visit: Visit) -> Reply:
                sent = visit.text("csrf").encode(errors="replace")
                if method == "POST" and not secrets.compare_digest(sent, session.csrf.encode()):
                    raise PageError(
                        403,
                        "This form is from an earlier login, so what you sent was not done.",
                        "Go back, reload the page and send it again.",
                    )
                return own(request, session, visit)

            return await self._answer(request, session, reply, most_bytes)

        return Route(path, endpoint, methods=[method])

    async def _answer(
        self, request: Request, session: Session | None, reply: Callable[[Visit], Reply], most: int
    ) -> Response:
        try:
            visit = Visit(request.query_params, await _form(request, most))
            answer = await run_in_threadpool(reply, visit)
        except WardsumError as error:
            answer = Page("problem.html", problem=error)
        except (OSError, sqlite3.Error) as error:
            log.error("A page failed: %s", error)
            why = getattr(error, "strerror", None) or error  # without this machine's paths
            problem = PageError(500, f"{why}.", "Check the disk's free space and permissions.")
            answer = Page("problem.html", problem=problem)
        finally:
            await request.close()  # Uploads that went to disk are deleted here.
        return await run_in_threadpool(self._response, request, session, answer)

    def _response(self, request: Request, session: Session | None, reply: Reply) -> Response:
        if isinstance(reply, Response):
            return reply
        if isinstance(reply, Redirect):
            if session:
                session.notice = reply.notice
            return RedirectResponse(reply.path, 303)
        shown: dict[str, object] = {"title": self._console.title, "session": session}
        if session:
            path = self._page_of(request.url.path)
            shown |= {"card": self._card, "path": path, "notice": "", "lost": ""}
            shown |= self._console.everywhere()
            if _is_active(request):
                shown["notice"], session.notice = session.notice, ""
                shown["lost"], session.lost = session.lost, ""
        html = self._templates.get_template(reply.template).render(
            {**shown, **reply.shown, "problem": reply.problem}
        )
        return HTMLResponse(html, getattr(reply.problem, "status", 400) if reply.problem else 200)

    def _page_of(self, path: str) -> str:
        """The page from which a form is sent to `path`; or `path`, if that is a page."""
        while path and not (path == "/password" or self._offers("GET", path)):
            path = path.rpartition("/")[0]
        return path or "/"

    def _offers(self, method: str, path: str) -> bool:
        return any(a.method == method and a.matches(path) for a in self._console.actions)

    def _elsewhere(self, request: Request, session: Session, visit: Visit) -> Reply:
        if self._offers("POST", request.url.path):
            return Redirect(self._page_of(request.url.path))
        raise PageError(404, "There is no such page.", "Choose one from the menu.")

    def _act(self, action: Action, request: Request, session: Session, visit: Visit) -> Reply:
        subject = self._console.subject(session.login.name)
        return action.handler(subject, visit, **request.path_params)

    async def _login(self, request: Request) -> Response:
        def reply(visit: Visit) -> Reply:
            name, problem = visit.text("name"), None
            lost = _LOST if "lost" in visit.query else ""
            if request.method == "POST":
                try:
                    login = self._sessions.check(name, visit.text("password"), _address(request))
                except PageError as refusal:
                    log.warning("Refused a login from %s", _address(request))
                    problem = refusal
                else:
                    log.info("%s logged in from %s", login.name, _address(request))
                    wanted = visit.query.get("next", "")
                    ours = re.fullmatch(r"(/[a-z0-9_-]+)+", wanted)
                    session = self._sessions.open(login)
                    session.lost = lost
                    return self._admitted(session, wanted if ours else "/")
            shown = {"typed": name, "party": self._card.name, "lost": lost}
            return Page("login.html", shown, problem)

        return await self._answer(request, None, reply, FORM_BYTES)

    def _admitted(self, session: Session, path: str) -> Response:
        response = RedirectResponse(path, 303)
        response.set_cookie(self._cookie, session.token, httponly=True, secure=self._secure)
        return response

    def _logout(self, request: Request, session: Session, visit: Visit) -> Reply:
        self._sessions.close(session)
        response = RedirectResponse("/login", 303)
        response.delete_cookie(self._cookie)
        return response

    def _change_password(self, request: Request, session: Session, visit: Visit) -> Reply:
        name, new, logins = session.login.name, visit.text("new"), self._sessions.logins
        try:
            self._sessions.check(name, visit.text("password"), _address(request))
            if new != visit.text("again"):
                raise WardsumError("The two new passwords differ.", "Type the same one twice.")
            if logins.check(name, new):
                raise WardsumError("That is your present password.", "Choose another one.")
            logins.reset(name, new)
        except WardsumError as error:
            return _password_page(error)
        renewed = self._sessions.open(self._sessions.check(name, new, _address(request)))
        renewed.notice = "Your password is changed."
        return self._admitted(renewed, "/")


async def _form(request: Request, most_bytes: int) -> FormData:
    if request.method != "POST":
        return FormData()
    # The server reads no more than a stated length, so checking that one suffices.
    if "transfer-encoding" in request.headers:
        raise PageError(411, "The form does not state its length.", "Send it from a browser.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        limit = f"{most_bytes >> 20} MB" if most_bytes >> 20 else f"{most_bytes >> 10} kB"
        raise PageError(413, f"That is more than {limit}.", "Go back, and send less at a time.")
    try:
        return await request.form(max_files=MOST_FILES, max_fields=MAX_COLUMNS + 10)
    except (HTTPException, ClientDisconnect, ValueError):
        raise PageError(
            400, "The form could not be read.", f"Send it again, with {MOST_FILES} files at most."
        ) from None


def _password_page(problem: WardsumError | None = None) -> Page:
    return Page("password.html", {"shortest": SHORTEST_PASSWORD}, problem)


def _frame(request: Request, session: Session, visit: Visit) -> Reply:
    """The menu and the banners alone, for a page of which nothing else changes."""
    return Page("layout.html", {"name": "", "path": visit.query.get("path", "/")})


def _is_active(request: Request) -> bool:
    return "x-refresh" not in request.headers


def _address(request: Request) -> str:
    return request.client.host if request.client else ""
