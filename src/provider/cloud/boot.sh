# The entry point of a rented container. It downloads usher from the gateway, runs the sidecar, and
# removes its own machine if it is left without a gateway.
#
# boot.rs drops the comments and the indentation, and puts these in front:
#
#   the arguments    those of `usher`
#   usher_url        where the gateway serves its executable
#   usher_patience   the seconds for which to try that download
#   usher_id         the cloud's id for this machine
#   usher_key        the cloud's key for this machine alone
#   usher_own_url    where DELETE removes this machine
#
# Every variable starts with `usher_`, because assigning to one of the engine's would change it.

usher_dir=$(mktemp -d) || exit 1
usher_pid=
trap 'rm -rf "$usher_dir"' EXIT
trap '[ -z "$usher_pid" ] || kill $usher_pid; wait; exit 0' TERM INT

# Makes a call with the method $1, the URL $2 and the token $3, and leaves the reply in the files
# `head` and `body`. printf is built in, so the token is on no command line.
call() (
  cd "$usher_dir" || exit
  if command -v curl >/dev/null; then
    printf 'Authorization: Bearer %s\n' "$3" |
      curl -fsS --connect-timeout 10 -y 30 -Y 1 -H @- -X "$1" -D head -o body "$2"
  elif command -v python3 >/dev/null; then
    # RunPod's firewall refuses Python's own user agent.
    printf %s "$3" | python3 -c '
      import sys,urllib.request as u
      q=u.Request(sys.argv[2],method=sys.argv[1],headers={"User-Agent":"usher"})
      q.add_unredirected_header("Authorization","Bearer "+sys.stdin.read())
      r=u.urlopen(q,timeout=30)
      open("head","w").write(str(r.headers))
      open("body","wb").write(r.read())' "$1" "$2"
  else
    printf 'header=Authorization: Bearer %s\n' "$3" >wgetrc
    WGETRC=wgetrc wget -nv -S -t1 -T30 --max-redirect=0 --method="$1" -O body "$2" 2>head ||
      { tail -n 1 head >&2; false; }
  fi
)

# The checksum comes from the same reply as the file, so an upgrade of the gateway cannot part them.
download() {
  call GET "$usher_url" "$USHER_JOIN_TOKEN" || return
  usher_sum=$(sha256sum <"$usher_dir/body") || return
  grep -qi "x-usher-sha256: *${usher_sum%% *}" "$usher_dir/head" && return
  echo "usher: the download does not match its SHA-256" >&2
  false
}

# Tries for about 14 minutes. A call that works usually ends this script with its container.
remove_machine() {
  echo "usher: there is no gateway, so this machine removes itself" >&2
  [ -n "$usher_id" ] && [ -n "$usher_key" ] || { echo "usher: it has no key for that" >&2; exit 1; }
  usher_try=0
  until call DELETE "$usher_own_url" "$usher_key" || [ $((usher_try += 1)) -gt 40 ]; do
    sleep $usher_try
  done
  exit 1
}

usher_end=$(($(date +%s) + usher_patience))
until download; do
  [ "$(date +%s)" -lt $usher_end ] || remove_machine
  sleep 2
done
mv "$usher_dir/body" "$usher_dir/usher"
chmod +x "$usher_dir/usher"

# The shell acts on a signal during `wait`, but not while a command runs in the foreground.
"$usher_dir/usher" "$@" &
usher_pid=$!
wait $usher_pid
usher_status=$?
usher_pid=

# A gateway that still knows this worker reads the container's log, and then removes the machine.
download 2>/dev/null && exit $usher_status
remove_machine
