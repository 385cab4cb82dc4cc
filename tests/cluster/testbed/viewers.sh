#!/usr/bin/env bash
# What people look at a run with: Chromium and its driver, TensorBoard, and Prometheus' parser. Tests start them.
#   viewers.sh install | env
source "$(dirname "$0")/lib.sh"

VENV=$TESTBED_TOOLS/viewers

cmd_install() {
  apt_install chromium fonts-dejavu-core
  pip_install "$VENV" 'playwright==1.*' 'prometheus-client==0.*' 'tensorboard==2.22.*'
}

cmd_env() { exports TESTBED_VIEWERS_PYTHON="$VENV/bin/python"; }

dispatch "$@"
