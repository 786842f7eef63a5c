#!/bin/bash
# Runs a parmod command, and requeues it before each time limit until it has finished.
#
#   sbatch --time=4:00:00 deploy/requeue.sbatch parmod train sac HalfCheetah-v5
#   sbatch --time=4:00:00 --array=0-4 deploy/requeue.sbatch parmod train sac HalfCheetah-v5 --seed %a
#
# In an array, %a in any argument becomes the task's index. --overwrite holds for the first start alone.
# The warning may come 3 minutes before the limit, so give --time well above that, or the job is requeued for ever
# before it has learned anything.
#
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

pid='' received='' ended=''
pass_on() {
    received=$1 interrupted=yes
    # Only to the main process: an env's simulators would die of it.
    [[ $pid ]] && kill -s "$1" "$pid" 2>/dev/null
}
trap 'pass_on USR1' USR1
trap 'ended=yes; pass_on TERM' TERM

if (($# == 0)); then
    echo "usage: sbatch [OPTION...] requeue.sbatch COMMAND [ARGUMENT...]" >&2
    exit 2
fi
job=$SLURM_JOB_ID
if [[ $SLURM_ARRAY_TASK_ID ]]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID  # one task's own id also names the whole array
    set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"
fi

# A later start goes on with the job that the first one began. The variable tells parmod whether it did begin.
for argument; do
    shift
    [[ $argument == --overwrite ]] && export PARMOD_OVERWRITE_ONCE=$job
    [[ $argument == --overwrite && ${SLURM_RESTART_COUNT:-0} -gt 0 ]] || set -- "$@" "$argument"
done

"$@" &  # bash runs no trap while a command is in the foreground
pid=$!
[[ $received ]] && pass_on "$received"

# A signal ends `wait` early, and SLURM kills what is left once this shell has gone.
interrupted=yes
while [[ $interrupted ]]; do
    interrupted=''
    wait "$pid"
    status=$?
done
pid=''

# Until parmod has set its handlers, the warning kills it.
[[ $received == USR1 && $status == $((128 + $(kill -l USR1))) ]] && status=75

# After SIGTERM, SLURM has already either requeued the job or ended it for good.
if [[ $status == 75 && ! $ended ]]; then
    scontrol requeue Incomplete "$job"  # without Incomplete it would revive a job that was cancelled just now
fi
exit "$status"
