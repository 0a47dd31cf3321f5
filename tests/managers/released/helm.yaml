# For: helm install mine dask/dask -f THIS_FILE
# The scheduler's image needs `dask-scheduler`, which distributed 2026.6 dropped.
worker:
  replicas: 1
  resources:
    limits:
      memory: 16384Mi
      nvidia.com/gpu: '1'
  image:
    dask_worker: dask
  custom_scheduler_url: worker
  extraArgs:
  - mine-dask-scheduler:8786
  - --preload-nanny=dask_gpusetup
  - --nthreads=1
  - --memory-limit=17179869184
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  env:
  - name: GPUSETUP_SETTINGS
    value: v1.eyJwcm9maWxlIjpmYWxzZSwiZGV2aWNlLWFzc2lnbm1lbnQiOnRydWUsImN1ZGEtY29udGV4dCI6dHJ1ZSwicmVzb3VyY2UtdGFncyI6eyJleHRyYSI6eyJpdCdzIFwiJEhPTUVcIiBgaWRgICQoaWQpOyBcXCAjXG4lc3t7eH19IGdyXHUwMGY2XHUwMGRmZSBcdWQ4M2RcdWRlODAiOjN9fX0
