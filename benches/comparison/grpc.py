"""tonic over verbline's byte streams, beside tonic over TCP."""

from dataclasses import dataclass

from .install import built_grpc_example
from .model import Case, Check, Figures, Stage, Tool
from .ours import figures_in
from .peers import Tonic
from .processes import KEEP_FREED_MEMORY, fresh_port, has_announced, output_of_client


@dataclass(frozen=True)
class TonicOverVerbline:
    """The program in examples/grpc, which has the runtime and the settings of the tonic peer."""

    size: int = 32
    needs = (Tool.GRPC_EXAMPLE,)

    def run(self, stage: Stage) -> Figures:
        program = [built_grpc_example(), f"127.0.0.1:{fresh_port()}"]
        load = "--in-flight=1", f"--size={self.size}", f"--seconds={stage.seconds}"
        server, client = [*program, "server"], [*program, "client", *load]
        return figures_in(output_of_client(server, has_announced, client, stage, KEEP_FREED_MEMORY))


GRPC = Case(
    "grpc/round-trip/tonic",
    TonicOverVerbline(),
    Tonic(),
    (Check("p50_ns", at_most=0.5), Check("mean_ns")),
)
