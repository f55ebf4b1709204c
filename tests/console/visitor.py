"""A person at a console, without a browser."""

import re

import httpx

from wardsum.web.logins import Logins

PASSWORD = "correct horse battery staple"


class Visitor(httpx.Client):
    def __init__(self, address, **options):
        super().__init__(base_url=address, trust_env=False, timeout=120, **options)

    def log_in(self, name, password=PASSWORD, then="/"):
        return self.post("/login", params={"next": then}, data={"name": name, "password": password})

    def field(self, path, name):
        return re.search(rf'name="{name}" value="([^"]*)"', self.get(path).text)[1]

    def send_form(self, path, files=None, **fields):
        return self.post(
            path, data={"csrf": self.field("/password", "csrf"), **fields}, files=files
        )


def add_login(home, name):
    Logins(home).add(name)
    Logins(home).reset(name, PASSWORD)
