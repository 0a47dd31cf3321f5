name: dask
services:
  dask.scheduler:
    resources:
      vcores: 1
      memory: 2048
      gpus: 0
    env: {}
    files: {}
    script: |
      python -m dask scheduler --port=0 --dashboard-address=:0 --scheduler-file scheduler.json &
      until address=$(python -c "import json; print(json.load(open('scheduler.json'))['address'])" 2>/dev/null); do
          kill -0 $! 2>/dev/null || { wait $!; exit 1; }
          sleep 0.5
      done
      python -m skein.cli kv put current --key dask.scheduler --value "$address" || exit
      wait $!
  dask.worker:
    instances: 1
    depends:
    - dask.scheduler
    max_restarts: 3
    resources:
      vcores: 1
      memory: 16384
      gpus: 1
    env:
      GPUSETUP_SETTINGS: v1.eyJwcm9maWxlIjpmYWxzZSwiZGV2aWNlLWFzc2lnbm1lbnQiOnRydWUsImN1ZGEtY29udGV4dCI6dHJ1ZSwicmVzb3VyY2UtdGFncyI6eyJleHRyYSI6eyJpdCdzIFwiJEhPTUVcIiBgaWRgICQoaWQpOyBcXCAjXG4lc3t7eH19IGdyXHUwMGY2XHUwMGRmZSBcdWQ4M2RcdWRlODAiOjN9fX0
    files: {}
    script: |
      address=$(python -m skein.cli kv get current --key dask.scheduler --wait) || exit
      exec python -m dask worker "$address" --name "$SKEIN_CONTAINER_ID" --preload-nanny=dask_gpusetup --nthreads=1 --memory-limit=17179869184
