apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dask
spec:
  idleTimeout: 0
  worker:
    replicas: 1
    spec:
      containers:
      - name: worker
        image: ghcr.io/dask/dask:latest
        args:
        - dask
        - worker
        - --name
        - $(DASK_WORKER_NAME)
        - --dashboard
        - --dashboard-address
        - '8788'
        - --preload-nanny=dask_gpusetup
        - --nthreads=1
        - --memory-limit=17179869184
        resources:
          limits:
            memory: 16384Mi
            nvidia.com/gpu: '1'
        ports:
        - name: http-dashboard
          containerPort: 8788
          protocol: TCP
        env:
        - name: GPUSETUP_SETTINGS
          value: v1.eyJwcm9maWxlIjpmYWxzZSwiZGV2aWNlLWFzc2lnbm1lbnQiOnRydWUsImN1ZGEtY29udGV4dCI6dHJ1ZSwicmVzb3VyY2UtdGFncyI6eyJleHRyYSI6eyJpdCdzIFwiJEhPTUVcIiBgaWRgICQoaWQpOyBcXCAjXG4lc3t7eH19IGdyXHUwMGY2XHUwMGRmZSBcdWQ4M2RcdWRlODAiOjN9fX0
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
  scheduler:
    spec:
      containers:
      - name: scheduler
        image: ghcr.io/dask/dask:latest
        args:
        - dask
        - scheduler
        - --host
        - 0.0.0.0
        ports:
        - name: tcp-comm
          containerPort: 8786
          protocol: TCP
        - name: http-dashboard
          containerPort: 8787
          protocol: TCP
        readinessProbe:
          httpGet:
            port: http-dashboard
            path: /health
          initialDelaySeconds: 0
          periodSeconds: 1
          timeoutSeconds: 300
        livenessProbe:
          httpGet:
            port: http-dashboard
            path: /health
          initialDelaySeconds: 15
          periodSeconds: 20
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: dask
        dask.org/component: scheduler
      ports:
      - name: tcp-comm
        protocol: TCP
        port: 8786
        targetPort: tcp-comm
      - name: http-dashboard
        protocol: TCP
        port: 8787
        targetPort: http-dashboard
