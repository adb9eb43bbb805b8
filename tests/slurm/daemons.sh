#!/usr/bin/env bash
# Runs a two-node SLURM cluster from the current folder until its input closes or a daemon dies.
# conftest.py starts it as the first process of new namespaces, so that its end also ends every daemon and job.
set -euo pipefail

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo takes a machine with only 127.0.0.1 for one without IPv4

mkdir -p state n1 n2
touch gpu0 gpu1 gpu2 gpu3 # SLURM wants a file for each GPU
echo "Name=gpu File=$PWD/gpu[0-3]" >gres.conf
cat >slurm.conf <<CONFIG
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket=$PWD/munge.socket,cred_expire=10
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/%n
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/%n.pid
SlurmctldLogFile=$PWD/controller.log
SlurmdLogFile=$PWD/%n.log
MailProg=/bin/true
MessageTimeout=60
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=4000 Gres=gpu:4
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002
PartitionName=main Nodes=n1,n2 Default=YES
CONFIG

(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --seed-file="$PWD/munge.seed" --log-file="$PWD/munge.log" --force
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch started
cat <&0 &
wait -n
