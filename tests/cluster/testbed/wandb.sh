#!/usr/bin/env bash
# A stand-in for Weights & Biases on port 8080 of the namespace, and the official client.
#   wandb.sh install | up | env | down
#   wandb.sh stop | start                  an outage that keeps the data
#   wandb.sh fault ANSWER [COUNT [MATCH]]  spoils the next COUNT requests whose path or GraphQL text has MATCH.
#       ANSWER is an HTTP status, "hang", or "lost": applied, and closed without an answer.
source "$(dirname "$0")/lib.sh"

VENV=$TESTBED_TOOLS/wandb URL=http://127.0.0.1:8080

cmd_install() {
  "$HERE/netns.sh" install
  pip_install "$VENV" 'graphql-core==3.2.*' 'wandb==0.32.*'
}

cmd_fault() {
  in_ns curl -sS --fail-with-body --noproxy '*' -o /dev/null $URL/_fault \
    -d "$(printf '{"answer": "%s", "count": %d, "match": "%s"}' "${1:?}" "${2:-1}" "${3:-}")"
}

cmd_start() {
  [[ -d $STATE ]] || die "not up"
  alive server && return
  start server "$VENV/bin/python" "$HERE/wandb_server.py" "$STATE" "${URL#http://}"
  await server 30 cmd_fault 500 0
}

cmd_stop() { stop server; }

cmd_up() {
  need "$VENV/bin/python"
  begin_up
  mkdir "$STATE/client"
  cmd_start
}

# The official client would otherwise report errors home, and ask a cloud's metadata address.
cmd_env() {
  exports WANDB_BASE_URL=$URL WANDB_API_KEY=0123456789abcdef0123456789abcdefdummykey WANDB_ERROR_REPORTING=false \
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=$URL WANDB_{DIR,CACHE_DIR,CONFIG_DIR,DATA_DIR}="$STATE/client" \
    TESTBED_WANDB_DIR="$STATE" TESTBED_WANDB_PYTHON="$VENV/bin/python"
}

cmd_down() {
  cmd_stop
  rm -rf "$STATE"
}

dispatch "$@"
