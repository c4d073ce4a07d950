# A chat model behind OpenAI's API. docs/serving/operations.md says how to build the image and make the Secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  progressDeadlineSeconds: 1200 # Above what the startup probe allows.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      # preStop's 10 s, unregister_model_timeout's 60 s, and 10 s for the workers to exit.
      terminationGracePeriodSeconds: 80
      shareProcessNamespace: true # The pod's first process then reaps what a killed worker leaves behind.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: torchkiln-hf:1
          command: [torchkiln, serve]
          args:
            - --hf=HuggingFaceTB/SmolLM2-135M-Instruct
            - --inference-keys-file=/etc/kiln-keys/inference
            - --access-log
            # The management API and gRPC stay on the pod's loopback.
            - --set=inference_address=http://0.0.0.0:8080
            - --set=metrics_address=http://0.0.0.0:8082
            - --set=unregister_model_timeout=60
          workingDir: /home/kiln # key_file.json goes here, so `kubectl exec deploy/chat -- torchkiln status` works.
          env:
            - {name: HF_HOME, value: /home/kiln/huggingface}
            - {name: KILN_CACHE_DIR, value: /home/kiln/kernels}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 8082}
          startupProbe: # 15 minutes to download and compile the model.
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe: # It asks only for the server, which replaces dead workers itself.
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # SIGTERM closes the listener at once, so it must wait until no proxy sends to this pod.
              exec:
                command: [sleep, "10"]
          resources: # Equal and whole, so that a node with the static CPU policy gives the pod cores of its own.
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/kiln-keys, readOnly: true} # With subPath, it would never be updated.
            - {name: home, mountPath: /home/kiln}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: chat-keys, defaultMode: 0440}
        - name: home
          emptyDir: {sizeLimit: 4Gi}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector: {app: chat}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: chat
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: chat}
