"""The services and messages of protos/, from the descriptors that `make protos` compiles.

Generated Python would be bound to a version of protobuf, and would clash with a client's in the same process.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DESCRIPTORS = Path(__file__).with_name("protos") / "descriptors.binpb"
POOL = descriptor_pool.DescriptorPool()
_CLASSES = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file, POOL)
MESSAGES = {name.rpartition(".")[2]: kind for name, kind in _CLASSES.items()}
