//! The launches of `source/rows.cu`.

use burn::tensor::{DType, Tensor};

use super::launch::{Argument, buffer, integers, pack};
use super::{Gpu, Launch, Module};
use crate::kernels::{Modulation, Rows, Runs};

/// Warps in a block.
const WARPS: usize = 4;
/// The same where a block has a whole tile to itself.
const MANY_WARPS: usize = 16;

/// The kernels' `Layout`.
#[derive(Clone, Copy)]
struct Layout {
    shape: [usize; 2],
    dtype: DType,
    runs: Runs,
    table: [usize; 2],
    part: usize,
}

impl Layout {
    fn plain(y: &Tensor<2>) -> Layout {
        let [rows, width] = y.dims();
        Layout { shape: [rows, width], dtype: y.dtype(), runs: Runs::uniform(rows), table: [1, width], part: 0 }
    }

    fn modulated(y: &Tensor<2>, by: &Modulation) -> Layout {
        Layout { runs: by.runs, table: by.table.dims(), part: by.part, ..Layout::plain(y) }
    }

    fn tiles(self) -> usize {
        self.runs.tiles(self.shape[0]).count()
    }

    /// The blocks that give a thread to each pack of `values`.
    fn blocks_for(self, values: usize) -> usize {
        (values / pack(self.shape[1]).1).div_ceil(32 * WARPS)
    }

    fn thread_for_each_pack(self) -> ([usize; 2], usize) {
        ([self.blocks_for(self.shape[0] * self.shape[1]), 1], WARPS)
    }

    fn warp_for_each_row(self) -> ([usize; 2], usize) {
        ([self.shape[0].div_ceil(WARPS), 1], WARPS)
    }

    fn thread_for_each_column_of_a_tile(self) -> ([usize; 2], usize) {
        ([self.tiles(), self.blocks_for(self.shape[1])], WARPS)
    }
}

impl Gpu {
    fn over_rows<const N: usize>(
        &self,
        kernel: &'static str,
        layout: Layout,
        ([x, y], warps): ([usize; 2], usize),
        arguments: [Argument; N],
    ) {
        let Layout { shape: [rows, width], dtype, runs, table: [levels, table_width], part } = layout;
        let module =
            Module { name: "rows", files: &[include_str!("source/rows.cu")], dtype, constants: vec![pack(width)] };
        let layout = integers([rows, width, runs.head, runs.length, levels, table_width, part * width]);
        let launch = Launch { module, kernel, grid: [x, y, 1], block: [32, warps], shared_bytes: 0 };
        self.run(launch, arguments.into_iter().chain([layout]));
    }

    /// From a row of `sums` for each tile.
    fn table_gradient(&self, sums: &Tensor<2>, layout: Layout) -> Tensor<2> {
        let (table, [tiles, span]) = (self.empty(layout.table, DType::F32, sums), sums.dims());
        let (grid, warps) =
            ([layout.table[0], layout.table[1].div_ceil(32)], if layout.table[0] > 1 { WARPS } else { MANY_WARPS });
        self.over_rows(
            "level_sums",
            layout,
            (grid, warps),
            [buffer(&table), buffer(sums), integers([tiles]), integers([span])],
        );
        table
    }
}

impl Rows for Gpu {
    fn column_sums(&self, y: Tensor<2>) -> Tensor<1> {
        let layout = Layout::plain(&y);
        let sums = self.empty([layout.tiles(), layout.shape[1]], DType::F32, &y);
        self.over_rows("tile_sums", layout, layout.thread_for_each_column_of_a_tile(), [&sums, &y].map(buffer));
        self.table_gradient(&sums, layout).squeeze_dim(0)
    }

    fn gelu(&self, y: Tensor<2>) -> Tensor<2> {
        let (layout, out) = (Layout::plain(&y), self.empty(y.dims(), y.dtype(), &y));
        self.over_rows("gelu", layout, layout.thread_for_each_pack(), [&out, &y].map(buffer));
        out
    }

    fn gelu_backward(&self, y: Tensor<2>, gradient: Tensor<2>) -> Tensor<2> {
        let (layout, out) = (Layout::plain(&y), self.empty(y.dims(), y.dtype(), &y));
        self.over_rows("gelu_backward", layout, layout.thread_for_each_pack(), [&out, &y, &gradient].map(buffer));
        out
    }

    fn norm(&self, x: Tensor<2>, by: &Modulation, output: DType) -> Tensor<2> {
        let out = self.empty(x.dims(), output, &x);
        let layout = Layout::modulated(&out, by);
        self.over_rows("layer_norm", layout, layout.warp_for_each_row(), [&out, &x, &by.table].map(buffer));
        out
    }

    fn norm_backward(&self, x: Tensor<2>, by: &Modulation, gradient: Tensor<2>) -> [Tensor<2>; 2] {
        let (layout, [rows, width]) = (Layout::modulated(&gradient, by), x.dims());
        let shapes = [[rows, width], [layout.tiles(), 2 * width], [rows, 2]];
        let [dx, sums, moments] = shapes.map(|shape| self.empty(shape, DType::F32, &x));
        let buffers = [&dx, &sums, &moments, &x, &by.table, &gradient].map(buffer);
        self.over_rows("layer_norm_backward", layout, ([layout.tiles(), 1], MANY_WARPS), buffers);
        [dx, self.table_gradient(&sums, layout)]
    }

    fn gated_add(&self, x: Tensor<2>, y: Tensor<2>, gate: &Modulation) -> Tensor<2> {
        let (layout, out) = (Layout::modulated(&y, gate), self.empty(x.dims(), DType::F32, &x));
        self.over_rows("gated_add", layout, layout.warp_for_each_row(), [&out, &x, &y, &gate.table].map(buffer));
        out
    }

    fn gated_add_backward(&self, y: Tensor<2>, gate: &Modulation, gradient: Tensor<2>) -> [Tensor<2>; 2] {
        let (layout, dy) = (Layout::modulated(&y, gate), self.empty(y.dims(), y.dtype(), &y));
        let sums = self.empty([layout.tiles(), layout.shape[1]], DType::F32, &y);
        let buffers = [&dy, &sums, &y, &gate.table, &gradient].map(buffer);
        self.over_rows("gated_add_backward", layout, layout.thread_for_each_column_of_a_tile(), buffers);
        [dy, self.table_gradient(&sums, layout)]
    }
}
