#!/usr/bin/env bash
# Start a single-node Slurm on loopback, for trying `--executor slurm` and for its test.
# Needs root and Debian's slurm-wlm and munge. It keeps everything in DIR and changes no system configuration.
#
#   eval "$(scripts/slurm-node.sh start DIR)"
#   scripts/slurm-node.sh stop DIR
set -euo pipefail
action=${1:?start or stop}
dir=$(realpath -m "${2:?a directory for its state}")

if [ "$action" = stop ]; then
  cat "$dir"/*.pid | xargs kill
  exit
fi

mkdir -p "$dir"/{state,spool}
[ -f "$dir/munge.key" ] || mungekey --create --keyfile "$dir/munge.key"
munged --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" --pid-file "$dir/munged.pid" \
  --log-file "$dir/munged.log" --seed-file "$dir/munged.seed" >&2

node=$(hostname -s)
cat >"$dir/slurm.conf" <<CONF
ClusterName=epsbench
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$dir/munge.socket
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
ReturnToService=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=$(nproc --all) State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
# A requeued job waits for its old credential to expire, which takes two minutes by default.
sed -i "s/^AuthInfo=.*/&,cred_expire=10/" "$dir/slurm.conf"

export SLURM_CONF=$dir/slurm.conf
slurmctld -c >&2
slurmd >&2
for _ in $(seq 30); do
  if [ "$(sinfo --noheader --format %t)" = idle ]; then
    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
    exit
  fi
  sleep 1
done
echo "Slurm did not start; see the logs in $dir" >&2
exit 1
