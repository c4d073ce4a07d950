"""The front end: TorchServe's APIs and the Open Inference Protocol, each over HTTP and gRPC, and their keys."""
