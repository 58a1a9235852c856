#!/usr/bin/env bash
# The steps that run on a TPU worker. gcloud retries ssh, so each is safe to repeat.
set -euo pipefail
script=$(realpath "$0")
mkdir -p -m 700 ~/dtjax-launch
cd ~/dtjax-launch

# A job holds the lock for as long as it lives. Unlike a pid file, that cannot outlast a reboot.
running() { ! flock --shared --nonblock job.lock true; }

identify() {
  [[ -s host ]] || cat /proc/sys/kernel/random/uuid >host
  printf '\nhost:%s:end\n' "$(<host)"
}

install() {
  exec 8>install.lock
  flock 8
  if [[ -e ~/dtjax-launch.tar ]]; then
    rm -rf source token
    tar -xmf ~/dtjax-launch.tar
    rm ~/dtjax-launch.tar
  fi
  # The image's Python may be too old for JAX; uv fetches a newer one.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --upgrade --target tools uv
  [[ -x venv/bin/python ]] || tools/bin/uv venv --quiet --python 3.12 venv
  tools/bin/uv pip install --quiet --python venv/bin/python --reinstall-package dtjax \
    './source[tpu,pinned]'
}

start() { # ATTEMPT KEY ARGUMENT...
  [[ -e attempt && $(<attempt) == "$1" ]] && return
  exec 9>job.lock
  flock --wait 5 9 || { echo "another job is running" >&2 && return 1; }
  rm -f status stopped pid
  echo "$1" >attempt
  echo "$2" >key
  trap '' HUP # the login may end, and hang up, before setsid's child has left it
  setsid --fork bash "$script" supervise "${@:3}" </dev/null >log 2>&1
}

supervise() { # ARGUMENT...
  trap : TERM # a shutdown signals every process; stay to record how dtjax ends
  local home=$PWD status=0
  export HF_TOKEN_PATH=$home/token PYTHONUNBUFFERED=1
  (($#)) || { echo 0 >status && return; }
  # export runs on one host, where JAX would wait for the rest of the slice.
  [[ $1 != export ]] || export JAX_PLATFORMS=cpu
  mkdir -p work
  (echo $BASHPID >pid && cd work && exec "$home/venv/bin/dtjax" "$@" 9>&-) || status=$?
  echo $status >status
}

report() { # OFFSET
  local state=lost
  touch log key
  if running; then state=running
  elif [[ -e stopped ]]; then state=130
  elif [[ -s status ]]; then state=$(<status)
  fi
  # Framed, because a retried ssh may have printed part of it before.
  printf '\nreport:%s:%s:%s:end\n' "$(<key)" "$state" "$(tail -c "+$(($1 + 1))" log | base64 -w0)"
}

stop() {
  running || return 0
  touch stopped
  kill -TERM "$(cat pid)" || true
  flock --shared --wait 120 job.lock true || kill -KILL "$(<pid)"
  flock --shared job.lock true
}

pack() { # OUT
  mkdir -p work
  cd work
  # A job that failed early has no folder, which is no reason to keep its TPU.
  if [[ -d $1 ]]; then tar -cf ~/dtjax-results.tar -C "$1" .
  else tar -cf ~/dtjax-results.tar --files-from /dev/null
  fi
}

# One line, so that bash reads no more of a file that a later launch may have replaced.
"$@"; exit
