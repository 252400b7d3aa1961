# shellcheck shell=bash
# The emulated machine's first process. The lab puts its settings before this text, and the command
# in "$@". The root is a view of the real machine's files, whose changes stay in memory.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
unset TERM
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t tmpfs run /run
mkdir -p /dev/shm /lib/modules "${outside:?}"
ln -s /proc/self/fd /dev/fd
mount -t 9p -o msize=512000 temp "$outside"

# The kernel loads the rest as they are needed.
mount --bind "${modules:?}" /lib/modules
modprobe --all virtio_net openvswitch br_netfilter tun
ip link set lo up
ip address add "${address:?}" dev eth0
ip link set eth0 up

stty -F /dev/ttyS1 raw
cd "${directory:?}"
status=0
# Open vSwitch 3.1 counts no cores in a machine's first ten seconds, and a switch that starts then
# never handles an upcall. So the program's clock starts later.
unshare --time --monotonic 60 --fork "$@" </dev/null &>/dev/ttyS1 || status=$?
# Changing a terminal's settings waits for its output to drain.
stty -F /dev/ttyS1 sane
echo "$status" >"$outside/${status_file:?}"
busybox poweroff -f
