# One real hospital. docs/containers.md has the steps from an invitation to a serving site.
name: wardsum-hospital

services:
  wardsum:
    image: wardsum:local
    pull_policy: never
    build:
      context: ../..
      args: [BASE, TORCH_INDEX, EXTRAS]
    command: [site, serve]
    restart: unless-stopped
    user: "10001:10001"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    pids_limit: 1024
    tmpfs: ["/tmp:size=1g,mode=1777"]
    environment:
      WARDSUM_CONSOLE_BIND: 0.0.0.0:8480
      # Passed on only if they are set; see docs/consoles.md.
      WARDSUM_CONSOLE_URL:
      WARDSUM_WEBHOOK:
      WARDSUM_MAIL_TO:
      WARDSUM_SMTP:
    ports: ["127.0.0.1:8480:8480"]
    volumes:
      - site:/data
      - ${WARDSUM_FILES:-./files}:/files:ro
    logging: { driver: local }
    healthcheck:
      test: [CMD, python, -Ic, "import urllib.request as u; u.urlopen('http://127.0.0.1:8480/login')"]
      interval: 15s
      timeout: 15s
      start_period: 5m

volumes:
  site:
