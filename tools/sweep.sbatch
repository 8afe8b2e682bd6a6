#!/bin/bash
# Every script x task x seed as one Slurm job array. From the repository's root:
#
#   SCRIPTS="ddqn_atari a2c_atari" TASKS="Pong Breakout" SEEDS="1 2 3" FLAGS="--total-steps 1e6" \
#     bash tools/sweep.sbatch --cpus-per-task=4 --time=1:00:00
#
# That counts the runs and submits this file, with any options passed on to sbatch. A task that is
# pre-empted saves and is requeued. Submitting the same sweep again continues what is unfinished.
#
#SBATCH --job-name=rl-scripts
#SBATCH --cpus-per-task=2
#SBATCH --export=ALL
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# With -d '' every line is read, and reaching the end counts as a failure.
read -rd '' -a scripts <<<"${SCRIPTS:-ddqn_atari}" || true
read -rd '' -a tasks <<<"${TASKS:-Pong}" || true
read -rd '' -a seeds <<<"${SEEDS:-1 2 3}" || true
read -rd '' -a flags <<<"${FLAGS:-}" || true
runs=$((${#scripts[@]} * ${#tasks[@]} * ${#seeds[@]}))

for script in "${scripts[@]}"; do
    if [[ ! -f ${script%.py}.py ]]; then
        echo "error: there is no ${script%.py}.py here. Submit from the repository's root" >&2
        exit 2
    fi
done
if [[ -z ${SLURM_JOB_ID:-} || -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    if ! command -v sbatch >/dev/null; then
        echo "error: there is no sbatch here. On one machine, use: python tools/sweep.py --help" >&2
        exit 2
    fi
    # The settings travel in the environment, which some sites do not pass on by default.
    exec sbatch --array="0-$((runs - 1))" --export=ALL "$@" "$0"
fi
index=$SLURM_ARRAY_TASK_ID
if ((index >= runs)); then
    echo "error: this sweep has $runs runs. Use --array=0-$((runs - 1))" >&2
    exit 2
fi

seed=${seeds[index % ${#seeds[@]}]}
task=${tasks[index / ${#seeds[@]} % ${#tasks[@]}]}
script=${scripts[index / ${#seeds[@]} / ${#tasks[@]}]%.py}

# The scripts size their emulator threads by SLURM_CPUS_PER_TASK too.
export SLURM_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
workers=()
[[ $script != a3c_* ]] || workers=(--processes "$SLURM_CPUS_PER_TASK")
python=python3
[[ ! -x .venv/bin/python || -n ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} ]] || python=.venv/bin/python

# exec, so that Slurm's SIGTERM reaches the script and Slurm waits for it to save.
exec "${PYTHON:-$python}" "$script.py" --env "$task" --seed "$seed" --resume \
    --run-dir "${OUT:-runs/sweep}/$script-${task//[^[:alnum:]._-]/_}-$seed" \
    ${workers[@]+"${workers[@]}"} ${flags[@]+"${flags[@]}"}
