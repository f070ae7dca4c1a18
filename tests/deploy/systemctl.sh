# A stand-in for systemctl, which really runs the unit's command. $1 is the folder that is its root.
cd "$1" || exit
shift
link=etc/systemd/system/multi-user.target.wants/packcall.service

pid() {
    pid=$(cat pid 2> /dev/null) && grep -qs '^State:.[^Z]' "/proc/$pid/status" && echo "$pid" || echo 0
}

stop() {
    [ "$(pid)" = 0 ] || kill "$(pid)"
    while [ "$(pid)" != 0 ]; do sleep 0.01; done
    rm -f pid
}

# Reads ExecStart as systemd.service(5) says, for words in double quotes.
start='
import codecs, os, re
(line,) = re.findall(rb"^ExecStart=(.*)", open("loaded", "rb").read(), re.M)
words = re.findall(rb"\"((?:\\.|[^\"\\])*)\"", re.sub(rb"%(.)", rb"\1", line))
words = [re.sub(rb"\$(\$)|\$\{\w*\}", rb"\1", codecs.escape_decode(word)[0]) for word in words]
os.setsid()
os.execv(words[0], words)
'

case $1 in
show)
    [ ! -e no-dbus ] || [ "$SUDO_USER" ] || { echo 'Failed to connect to bus' >&2; exit 1; }
    [ "$2" != --property=UnitPath ] || exec echo "$PWD/etc/systemd/system"
    printf 'MainPID=%s\nNeedDaemonReload=no\n' "$(pid)"
    ;;
daemon-reload) cp etc/systemd/system/packcall.service loaded 2> /dev/null || rm -f loaded ;;
enable) mkdir -p "${link%/*}" && ln -sf ../packcall.service $link ;;
disable) rm -f $link && stop ;;
stop) stop ;;
restart)
    stop
    python3 -ISc "$start" < /dev/null >> log 2>&1 &
    echo $! > pid
    ;;
*) exit 1 ;;
esac
