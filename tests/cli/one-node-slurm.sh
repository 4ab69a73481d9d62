#!/bin/sh
# Run a one-node Slurm cluster on 127.0.0.1 until terminated, with its files in the directory $1.
# Print the value of SLURM_CONF once the cluster accepts jobs. Requires root and Debian's slurm-wlm.
set -eu
mkdir -p "$1/state" "$1/spool"
cd "$1"
cluster_directory=$PWD
node_name=$(hostname -s)
head -c 1024 /dev/urandom >munge.key
chmod 600 munge.key
cat >slurm.conf <<EOF
ClusterName=test
SlurmctldHost=$node_name(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$cluster_directory/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation=$cluster_directory/state
SlurmdSpoolDir=$cluster_directory/spool
SlurmctldPidFile=$cluster_directory/slurmctld.pid
SlurmdPidFile=$cluster_directory/slurmd.pid
NodeName=$node_name NodeAddr=127.0.0.1 CPUs=2 RealMemory=2048
PartitionName=main Nodes=ALL Default=YES State=UP
EOF
export SLURM_CONF="$cluster_directory/slurm.conf"

daemon_pids=
trap 'kill $daemon_pids; wait' EXIT
trap exit INT TERM
munged -F -f --key-file munge.key --socket "$cluster_directory/munge.socket" --pid-file munge.pid \
    --seed-file munge.seed >munged.log 2>&1 &
daemon_pids=$!
sleep 1
for daemon in slurmctld slurmd; do
    $daemon -D -c >$daemon.log 2>&1 &
    daemon_pids="$! $daemon_pids"
done
timeout 30 sh -c 'until sinfo -h | grep -q idle; do sleep 0.5; done'
echo "$SLURM_CONF"
wait
