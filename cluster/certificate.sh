#!/usr/bin/env bash
# Make a cluster's key and certificate: certificate.sh FOLDER
#
# Dask checks no names, and trusts all that an authority has signed. So the certificate is its own
# authority, and the scheduler, the workers and the clients all show the same one.
set -euo pipefail
folder=${1:?usage: certificate.sh FOLDER}

if [[ -e $folder/tls.key ]]; then
    echo "$folder/tls.key exists, and a cluster may be using it. Remove it first." >&2
    exit 1
fi
umask 077
mkdir -p "$folder"
openssl ecparam -genkey -name prime256v1 -noout -out "$folder/tls.key"
openssl req -x509 -new -key "$folder/tls.key" -subj /CN=distrag -days 365 -out "$folder/tls.crt"
