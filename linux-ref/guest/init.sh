#!/busybox sh
# The guest's first process. It makes the host's files the root, under a layer in memory that
# takes the writes, and runs the job that machine.py left in the shared folder.
set -e
/busybox mkdir -p /bin /host /layer /new
/busybox --install -s /bin
export PATH=/bin

for module in /modules/*.ko; do
    insmod "$module"
done

# Without the cache, every Python import asks the host again for each directory on its path.
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "ro,cache=loose,$options" host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mount -t tmpfs run /new/run
mkdir /new/dev/pts /new/dev/shm /new/run/job
mount -t devpts pts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t 9p -o "$options" job /new/run/job
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

exec switch_root /new /bin/sh /run/job/script
