"""Links between processes, and the messages on them."""

import asyncio
import contextlib
import math
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import uvloop

from torchkiln.serving.config.model import ModelSettings, model_settings
from torchkiln.serving.errors import Conflict, ServingError
from torchkiln.serving.frontend.grpc.descriptors import DESCRIPTORS
from torchkiln.serving.metrics import MetricStore
from torchkiln.serving.routing.replica_set import ReplicaSet, ServerConnection
from torchkiln.serving.transport import tls
from torchkiln.serving.transport.credentials import Authority
from torchkiln.serving.transport.framing import pack, unpack
from torchkiln.serving.transport.link import Endpoint, LinkClosed, LocalNetwork
from torchkiln.serving.transport.messages import Answer, BundlePart, Cancel, ReadBundle, Started
from torchkiln.serving.transport.records import ModelView
from torchkiln.serving.transport.sockets import listen
from torchkiln.serving.transport.wire import Reply


class Recorder(Endpoint):
    def __init__(self):
        self.heard = []

    def on_message(self, link, message):
        self.heard.append(message)

    async def on_call(self, link, question):
        if question.offset < 0:
            raise Conflict("No: \udce9")
        return BundlePart(bytes(question.offset))


def network(secret="ours"):
    return tls.TlsNetwork(Authority(secret).new_credentials())


@contextlib.asynccontextmanager
async def listening(server, endpoint):
    if isinstance(server, LocalNetwork):
        server.listen(("here", 0), endpoint)
        yield "here", 0
        return
    with listen(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve(listener, endpoint))
        yield listener.getsockname()
        serving.cancel()
        await asyncio.wait([serving])


def ask(link, size=1):
    return link.call(ReadBundle(("m", "1"), "", size))


@pytest.mark.parametrize("make", [LocalNetwork, network])
def test_messages_keep_their_order_and_calls_return_or_raise(make):
    async def talk():
        sent = [Started("a"), Answer("a", Reply(200, bytes(3 << 20), {}), True, 0, 0), Cancel("b")] * 2
        async with listening(shared := make(), far := Recorder()) as address:
            link = shared.dial(address, Endpoint())
            for message in sent[:3]:
                link.send(message)
            assert len((await ask(link, 5 << 20)).data) == 5 << 20
            for message in sent[3:]:
                link.send(message)
            with pytest.raises(ServingError, match="No: ") as refusal:
                await ask(link, -1)
            link.close()
        assert far.heard == sent and (refusal.value.status, refusal.value.type_name) == (409, Conflict.type_name)

    uvloop.run(talk())


def test_another_release_and_another_secret_are_refused_by_name(monkeypatch):
    async def talk():
        ours = network()
        with monkeypatch.context() as patch:
            patch.setattr(tls, "PROTOCOL", "torchkiln 0.0.1, protocol 1")
            others = {f"is not {tls.PROTOCOL[:9]}": network()}
        for cause, other in (others | {"another secret": network("theirs")}).items():
            async with listening(other, far := Recorder()) as address:
                (link := ours.dial(address, Endpoint())).send(Cancel("a"))
                with pytest.raises(LinkClosed, match=cause):
                    await ask(link)
            assert link.is_stranger and not far.heard

    uvloop.run(talk())


def test_a_release_that_spoke_pickle_is_refused_by_name_on_either_side(caplog):
    hello = struct.pack("32s32s", b"0.1.0", bytes(32))  # What it sends first, whichever side it is.

    async def talk():
        async with await asyncio.start_server(lambda _, writer: writer.write(hello), "127.0.0.1", 0) as old:
            with pytest.raises(LinkClosed, match="does not speak TLS, so it is not torchkiln"):
                await ask(network().dial(old.sockets[0].getsockname(), Endpoint()))
        async with listening(network(), Recorder()) as address:
            reader, writer = await asyncio.open_connection(*address)
            writer.write(hello)
            with contextlib.suppress(ConnectionError):
                await reader.read()
            writer.close()
            await asyncio.sleep(0.1)

    uvloop.run(talk())
    assert "from 127.0.0.1 is refused: the other side does not speak TLS" in caplog.text


@pytest.mark.parametrize("after", ["never", "0 ms", "0.25 ms", "90 s", "p99.9"])
def test_a_models_settings_arrive_as_they_left(after):
    kiln = {"backup": {"after": after}, "memory": "1.5 GiB", "launcher": "a 'b c' 1", "options": {"a": None}}
    kiln["inputs"] = [{"name": "x", "datatype": "FP32", "shape": [-1]}]
    settings = model_settings({"deviceType": "CPU", "responseTimeout": 0.5, "kiln": kiln}, default_workers=2)
    assert unpack(pack(settings), ModelSettings) == settings


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    sources = sorted(path.name for path in DESCRIPTORS.parent.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'fresh'}", *sources]
    subprocess.run(command, cwd=DESCRIPTORS.parent, check=True)
    assert (tmp_path / "fresh").read_bytes() == DESCRIPTORS.read_bytes(), "Run `make protos`."


def test_infinity_survives_in_a_models_settings():
    settings = ModelSettings.model_validate({"minWorkers": 1, "maxWorkers": 2, "kiln": {"scaleDownAfter": math.inf}})
    assert unpack(pack(settings), ModelSettings) == settings


def test_a_server_that_drops_out_and_returns_is_the_same_replica():
    deployment = SimpleNamespace(settings=ModelSettings(minWorkers=1, maxWorkers=1), key=("m", "1"))
    replicas, servers = ReplicaSet(deployment, None, MetricStore()), {"a": ServerConnection(("a", 1), None)}
    replicas.update(ModelView("", 1, {"a": 1}), servers)
    before = replicas.replicas
    replicas.update(ModelView("", 1, {}), servers)
    replicas.update(ModelView("", 1, {"a": 1}), servers)
    assert replicas.replicas == before != []
