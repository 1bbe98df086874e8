"""The launcher of every `LaunchPlan`."""

from gemmtune_kernels.backends.prepared import Mover, PreparedKernel
from gemmtune_kernels.runtime import functions
from gemmtune_kernels.runtime.functions import BoundLaunch, Geometry, launch_nothing
from gemmtune_kernels.runtime.tensor_maps import TENSOR_MAP_BYTES, Encoder, encoder
from gemmtune_kernels.values.arguments import Operands, address_replacer, pack_gemm_args
from gemmtune_kernels.values.plan import LaunchPlan, TensorMap
from gemmtune_kernels.values.spec import LaunchSpec


class PlannedKernel(PreparedKernel):
    def __init__(self, plan: LaunchPlan, spec: LaunchSpec, ordinal: int = 0) -> None:
        super().__init__(spec, ordinal)
        self.plan, self.can_sort = plan, plan.can_sort
        self._function = functions.load(plan.source, ordinal)

    def mover(self, operands: Operands, pdl: bool = False) -> Mover:
        """The parameters are packed once, and a move changes only those that hold an address."""
        geometry = self._geometry(operands.m)
        if not geometry.blocks:
            return lambda *_: launch_nothing
        moved_arguments = address_replacer(pack_gemm_args(self.plan, operands, 0, pdl))
        maps, moving_maps = [bytes(TENSOR_MAP_BYTES)] * len(self.plan.tensor_maps), []
        for place, form in enumerate(self.plan.tensor_maps):
            if form and form.operand == "b":
                maps[place] = self._context.run(self._encoder(form, operands), operands.b.address)
            elif form and operands.m >= form.least_m:
                moving_maps.append((place, self._encoder(form, operands), form.operand == "a"))

        def move(a: int, u: int, d: int, workspace: int, stream: int) -> BoundLaunch:
            parameters = [*maps, moved_arguments(a, u, d, workspace)]
            for place, encode, is_of_a in moving_maps:
                parameters[place] = self._context.run(encode, a if is_of_a else d)
            return self._function.bind(parameters, geometry, stream, pdl or operands.sets_up_early)

        return move

    def _bind(self, operands: Operands, stream: int, workspace: int, pdl: bool) -> BoundLaunch:
        return self.mover(operands, pdl)(
            operands.a.address, operands.u.address, operands.d.address, workspace, stream
        )

    def _geometry(self, m: int) -> Geometry:
        plan = self.plan
        return Geometry(plan.grid.blocks(m), plan.threads, plan.shared_bytes, plan.cluster)

    def _encoder(self, form: TensorMap, operands: Operands) -> Encoder:
        matrix = getattr(operands, form.operand)
        return encoder(form, operands.m, matrix.stride, matrix.rows or self.plan.n)
