# A server and three nodes on one machine, with synthetic images. It has not been run: see README.md.
name: fedwin

x-fedwin: &fedwin
  build: {context: .., dockerfile: docker/Dockerfile}
  user: ${OWNER:?export OWNER=$$(id -u):$$(id -g), as only their owner can read the keys}
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *fedwin
  # For real images, mount them at /data, read-only, and add data.path=/data.
  command: [node, kit=/kit, threads=1]
  restart: on-failure

services:
  provision:
    <<: *fedwin
    profiles: [tools]
    command: [provision, "sites=[a,b,c]", host=server, port=9092, out=/kits, passphrase_file=/secret/ca-passphrase]
    network_mode: none
    volumes: [../kits:/kits, "~/.local/share/fedwin:/secret", /tmp]

  server:
    <<: *fedwin
    command: [serve, kit=/kit, "${RUN:-out=/runs/docker}"]
    # For nodes on other machines, provision with this machine's name as host=, and add: ports: ["9092:9092"]
    volumes: [../kits/server:/kit:ro, ../runs:/runs, /tmp]

  a:
    <<: *node
    volumes: [../kits/sites/a:/kit, /tmp]
  b:
    <<: *node
    volumes: [../kits/sites/b:/kit, /tmp]
  c:
    <<: *node
    volumes: [../kits/sites/c:/kit, /tmp]
