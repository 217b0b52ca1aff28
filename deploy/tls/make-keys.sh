#!/bin/sh
# make-keys.sh DIR [INSTALLED_DIR]
#
# Creates DIR with one key, its certificate, and the Dask configuration that uses them.
# INSTALLED_DIR is where the machines will see that directory, if it is not at the same path.
set -eu
directory=${1:?usage: make-keys.sh DIR [INSTALLED_DIR]}
umask 077
mkdir -- "$directory"
cd -- "$directory"
installed=$(printf %s "${2:-$PWD}" | sed "s/'/''/g")

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
  -subj /CN=mtdist -keyout key.pem -out cert.pem

cat > dask.yaml <<END
distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: &cert '$installed/cert.pem'
      scheduler: &identity {cert: *cert, key: '$installed/key.pem'}
      worker: *identity
      client: *identity
  # Results are tiny, so nothing can be spilled and a paused worker would never resume.
  worker:
    memory: {target: false, spill: false, pause: false}
  # Dask's value makes every large allocation slow.
  nanny:
    pre-spawn-environ: {MALLOC_TRIM_THRESHOLD_: null}
END
