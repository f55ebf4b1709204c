# The demo: an aggregator, three hospitals and a researcher. See docs/containers.md.
#
#   docker compose up                     the study runs to its result
#   WARDSUM_REVIEW=1 docker compose up    it waits for you to approve it at each hospital
name: wardsum-demo

x-hardened: &hardened
  image: wardsum:local
  pull_policy: never
  user: "10001:10001"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  pids_limit: 1024
  tmpfs: ["/tmp:size=1g,mode=1777"]

x-demo: &demo
  <<: *hardened
  entrypoint: [python, -m, wardsum.demo.containers]

x-party: &party
  <<: *demo
  restart: on-failure
  environment:
    WARDSUM_REVIEW: ${WARDSUM_REVIEW:-}
  depends_on:
    aggregator: { condition: service_healthy }
  healthcheck:
    test: [CMD, python, -Ic, "import urllib.request as u; u.urlopen('http://127.0.0.1:8480/login')"]
    interval: 15s
    timeout: 15s
    start_period: 5m

# No way out, and no address of the host's on it.
x-closed: &closed
  internal: true
  driver_opts: { com.docker.network.bridge.inhibit_ipv4: "true" }

services:
  # Does what the parties' administrators would: keys, invitations, rosters and datasets.
  setup:
    <<: *demo
    build:
      context: .
      args: [BASE, TORCH_INDEX, EXTRAS]
    command: [setup, /parties, "https://aggregator:8443"]
    environment: { HOME: /tmp }
    network_mode: none
    volumes:
      - aggregator:/parties/aggregator
      - hospital-1:/parties/hospital-1
      - hospital-2:/parties/hospital-2
      - hospital-3:/parties/hospital-3
      - researcher:/parties/researcher

  aggregator:
    <<: *hardened
    command: [aggregator, serve]
    restart: on-failure
    depends_on:
      setup: { condition: service_completed_successfully }
    volumes: [aggregator:/data]
    networks: [hospital-1, hospital-2, hospital-3, researcher]
    healthcheck:
      test:
        - CMD
        - python
        - -Ic
        - >-
          import ssl, urllib.request as u; u.urlopen('https://aggregator:8443/health',
          context=ssl.create_default_context(cafile='/data/home/certificate.pem'))
      interval: 5s
      timeout: 15s
      start_period: 5m

  hospital-1:
    <<: *party
    command: [site, "http://127.0.0.1:8481"]
    volumes: [hospital-1:/data]
    networks: [hospital-1]

  hospital-2:
    <<: *party
    command: [site, "http://127.0.0.1:8482"]
    volumes: [hospital-2:/data]
    networks: [hospital-2]

  hospital-3:
    <<: *party
    command: [site, "http://127.0.0.1:8483"]
    volumes: [hospital-3:/data]
    networks: [hospital-3]

  researcher:
    <<: *party
    command: [researcher, "http://127.0.0.1:8470"]
    volumes: [researcher:/data]
    networks: [researcher]

  # Docker publishes no port of a closed network, so this passes your browser's connections in.
  # It listens only at its address on `outside`, which no party can reach.
  consoles:
    <<: *demo
    command: [relay, doorway, 8481=hospital-1, 8482=hospital-2, 8483=hospital-3, 8470=researcher]
    restart: on-failure
    depends_on:
      setup: { condition: service_completed_successfully }
    ports: ["127.0.0.1:8481-8483:8481-8483", "127.0.0.1:8470:8470"]
    networks:
      outside: { aliases: [doorway] }
      hospital-1:
      hospital-2:
      hospital-3:
      researcher:
    healthcheck:
      test: [CMD, python, -Ic, "import socket; socket.create_connection(('doorway', 8470))"]
      interval: 15s
      timeout: 15s
      start_period: 5m

networks:
  outside:
  hospital-1: *closed
  hospital-2: *closed
  hospital-3: *closed
  researcher: *closed

volumes:
  aggregator:
  hospital-1:
  hospital-2:
  hospital-3:
  researcher:
