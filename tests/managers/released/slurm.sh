#!/usr/bin/env bash

#SBATCH -J dask-worker
#SBATCH -n 1
#SBATCH --cpus-per-task=1
#SBATCH --mem=16G
#SBATCH -t 00:30:00
#SBATCH --gres=gpu:1
export GPUSETUP_SETTINGS=v1.eyJwcm9maWxlIjpmYWxzZSwiZGV2aWNlLWFzc2lnbm1lbnQiOnRydWUsImN1ZGEtY29udGV4dCI6dHJ1ZSwicmVzb3VyY2UtdGFncyI6eyJleHRyYSI6eyJpdCdzIFwiJEhPTUVcIiBgaWRgICQoaWQpOyBcXCAjXG4lc3t7eH19IGdyXHUwMGY2XHUwMGRmZSBcdWQ4M2RcdWRlODAiOjN9fX0
python -m distributed.cli.dask_worker "${DASK_SCHEDULER_ADDRESS:?}" --nthreads 1 --memory-limit 16.00GiB --nanny --death-timeout 60 --preload-nanny=dask_gpusetup
