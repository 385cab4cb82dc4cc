//! The launches of `source/dropout.cu`.

use burn::tensor::{DType, Tensor};

use crate::driver::Gpu;
use crate::driver::launch::{Argument, Launch, Module, buffer, integers, null, pack};
use crate::kernels::dropout::{DropoutMask, DropoutParams};
use crate::tensors::rows;

/// Warps in a block.
const WARPS: usize = 4;

/// The kernels' `Mask`, for a matrix of this many rows.
fn described(mask: Option<&DropoutMask>, rows: usize) -> Argument {
    let Some(mask) = mask else { return Argument::Fields(vec![null(), integers([0; 4])]) };
    let DropoutParams { threshold, scale } = mask.params();
    let words = vec![mask.site, (rows / mask.keys.dims()[0]) as u32, threshold, scale.to_bits()];
    Argument::Fields(vec![buffer(&mask.keys), Argument::Words(words)])
}

fn launch(kernel: &'static str, dtype: DType, rows: usize, pack: (&'static str, usize)) -> Launch {
    let module = Module { name: "dropout", files: &[include_str!("source/dropout.cu")], dtype, constants: vec![pack] };
    Launch { module, kernel, grid: [rows.div_ceil(WARPS), 1, 1], block: [32, WARPS], shared_bytes: 0 }
}

impl Gpu {
    pub(super) fn drop_out(&self, x: &Tensor<2>, mask: &DropoutMask) -> Tensor<2> {
        let shape @ [rows, width] = x.dims();
        let out = self.empty(shape, x.dtype(), x);
        let arguments = [buffer(&out), buffer(x), described(Some(mask), rows), integers([rows]), integers([width])];
        self.run(launch("dropout", x.dtype(), rows, pack(width)), arguments);
        out
    }

    /// Launches a kernel whose `inputs` and result are all like attention's scores.
    pub(super) fn over_scores(
        &self,
        kernel: &'static str,
        inputs: &[Tensor<4>],
        mask: Option<&DropoutMask>,
    ) -> Tensor<4> {
        let shape @ [_, heads, queries, keys] = inputs[0].dims();
        let inputs = Vec::from_iter(inputs.iter().cloned().map(rows));
        let [rows, _] = inputs[0].dims();
        let out = self.empty([rows, keys], DType::F32, &inputs[0]);
        let sizes = [described(mask, rows), integers([rows, heads, queries, keys])];
        // These kernels move no packs, so the module that most widths use serves them all.
        self.run(launch(kernel, DType::F32, rows, pack(4)), [&out].into_iter().chain(&inputs).map(buffer).chain(sizes));
        out.reshape(shape)
    }
}
