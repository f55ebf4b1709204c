# A consortium's aggregator. docs/containers.md has the steps.
name: wardsum-aggregator

services:
  wardsum:
    image: wardsum:local
    pull_policy: never
    build:
      context: ../..
      args: [BASE, TORCH_INDEX, EXTRAS]
    command: [aggregator, serve, --bind, "0.0.0.0:8443"]
    restart: unless-stopped
    user: "10001:10001"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    pids_limit: 1024
    tmpfs: ["/tmp:size=64m,mode=1777"]
    environment:
      WARDSUM_DATABASE:
    # Docker's published ports go round the host's firewall, so opening this one is your choice.
    ports: ["${WARDSUM_LISTEN:-127.0.0.1:8443}:8443"]
    volumes:
      - aggregator:/data
      - ${WARDSUM_FILES:-./files}:/files:ro
    logging: { driver: local }
    healthcheck:
      # Its certificate names the public host, and this asks only whether it answers.
      test:
        - CMD
        - python
        - -Ic
        - >-
          import ssl, urllib.request as u;
          u.urlopen('https://127.0.0.1:8443/health', context=ssl._create_unverified_context())
      interval: 15s
      timeout: 15s
      start_period: 5m

volumes:
  aggregator:
