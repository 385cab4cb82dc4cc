//! The launches of `source/attention.cu`, and the tables that tell it who meets whom.

use std::collections::BTreeSet;
use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use super::launch::{Argument, buffer, optional, pack};
use super::{Gpu, Launch, Module};
use crate::kernels::plain::Plain;
use crate::kernels::{Attended, Attention, HeadGradients, Heads, Pattern, Rows, WIDEST_HEAD};
use crate::tensor;

/// A pattern on the device.
pub struct Tables {
    rows: Tensor<1>,
    by_query: Spans,
    by_key: Spans,
}

/// The kernels' `Span`s, and behind them the lists that they point to.
struct Spans {
    table: Tensor<1>,
    count: usize,
    longest: usize,
}

impl Tables {
    fn of(pattern: &Pattern, device: &Device) -> Tables {
        let groups = || pattern.groups.iter();
        let by_query = groups().map(|group| (group.queries.clone(), group.keys.iter().cloned().flatten().collect()));
        // Between two neighbouring ends, all keys are seen by the same queries.
        let ends = groups().flat_map(|group| &group.keys).flat_map(|keys| [keys.start, keys.end]);
        let ends = Vec::from_iter(ends.chain([0, pattern.length]).collect::<BTreeSet<_>>());
        let by_key = ends.windows(2).map(|ends| {
            let seeing = groups().filter(|group| group.keys.iter().any(|keys| keys.contains(&ends[0])));
            (ends[0]..ends[1], seeing.flat_map(|group| group.queries.clone()).collect())
        });
        Tables {
            rows: words(pattern.rows.iter().copied(), device),
            by_query: Spans::of(by_query.collect(), device),
            by_key: Spans::of(by_key.collect(), device),
        }
    }
}

impl Spans {
    fn of(spans: Vec<(Range<usize>, Vec<usize>)>, device: &Device) -> Spans {
        let mut table = vec![0; 4 * spans.len()];
        for (index, (span, met)) in spans.iter().enumerate() {
            let entry = [span.start, span.len(), table.len(), met.len()];
            table[4 * index..][..4].copy_from_slice(&entry);
            table.extend(met);
        }
        let longest = spans.iter().map(|(span, _)| span.len()).max().unwrap_or_default();
        Spans { table: words(table.into_iter().map(|word| word as u32), device), count: spans.len(), longest }
    }
}

/// Only our kernels read these, so the type that Burn knows them by does not matter.
fn words(words: impl ExactSizeIterator<Item = u32>, device: &Device) -> Tensor<1> {
    let length = words.len();
    tensor(words.map(f32::from_bits).collect(), [length], device)
}

/// A block's warps, and the tokens that they meet at a time. In f32 the tiles are twice as large.
fn tile_sizes(heads: &Heads) -> (usize, usize) {
    if heads.own.dtype() == DType::BF16 { (6, 64) } else { (3, 32) }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    ByQuery,
    ByKey,
}

/// The launch, and the kernels' `INPUTS`.
fn prepare(heads: &Heads, pass: Pass) -> (Launch, [Argument; 8]) {
    let (pattern, dtype, (warps, others)) = (&heads.pattern, heads.own.dtype(), tile_sizes(heads));
    let tables = pattern.uploaded.get_or_init(|| Tables::of(pattern, &heads.own.device()));
    let (kernel, spans) = match pass {
        Pass::Forward => ("attend", &tables.by_query),
        Pass::ByQuery => ("attend_backward_by_query", &tables.by_query),
        Pass::ByKey => ("attend_backward_by_key", &tables.by_key),
    };
    let (own, row_bytes) = (16 * warps, |values: usize| values * dtype.size() + 16);
    let (tiles, own_tiles) = (spans.longest.div_ceil(own), if pass == Pass::Forward { 1 } else { 2 });
    let shared_bytes =
        (own_tiles * own + 2 * others) * row_bytes(heads.width().next_multiple_of(16)) + own * row_bytes(others);

    let files = &[include_str!("source/tiles.cu"), include_str!("source/attention.cu")];
    let constants = vec![("HEAD", heads.width()), pack(heads.width()), ("WARPS", warps), ("OTHERS", others)];
    let (module, grid) = (
        Module { name: "attention", files, dtype, constants },
        [spans.count * tiles, heads.count(), pattern.samples()],
    );
    let padded_rows = pattern.real.as_ref().map_or(0, |real| real.dims()[0]);
    let shape = [pattern.length, heads.count(), heads.memory_rows(), padded_rows, tiles].map(|size| size as u32);
    let inputs = [
        buffer(&heads.own),
        optional(&heads.memory),
        buffer(&heads.gains[0]),
        buffer(&heads.gains[1]),
        optional(&pattern.real),
        buffer(&tables.rows),
        buffer(&spans.table),
        Argument::Words(shape.into_iter().chain([heads.scale().to_bits()]).collect()),
    ];
    (Launch { module, kernel, grid, block: [32 * warps, 1], shared_bytes }, inputs)
}

impl Attention for Gpu {
    fn attend(&self, heads: &Heads) -> Attended {
        if heads.width() > WIDEST_HEAD {
            return Plain.attend(heads);
        }
        let (own, (launch, inputs)) = (&heads.own, prepare(heads, Pass::Forward));
        let mixed = self.empty([own.dims()[0], heads.dim()], own.dtype(), own);
        let log_sums = self.empty([own.dims()[0], heads.count()], DType::F32, own);
        self.run(launch, [&mixed, &log_sums].map(buffer).into_iter().chain(inputs));
        Attended { mixed, log_sums }
    }

    fn attend_backward(&self, heads: &Heads, attended: &Attended, gradient: Tensor<2>) -> HeadGradients {
        if heads.width() > WIDEST_HEAD {
            return Plain.attend_backward(heads, attended, gradient);
        }
        let (like, Attended { mixed, log_sums }) = (|x: &Tensor<2>| self.empty(x.dims(), x.dtype(), x), attended);
        let (own, memory, alongs) = (like(&heads.own), heads.memory.as_ref().map(like), like(log_sums));

        let (launch, inputs) = prepare(heads, Pass::ByQuery);
        let gains =
            self.empty([launch.grid.iter().product::<usize>() * tile_sizes(heads).0, heads.width()], DType::F32, &own);
        self.run(launch, [&own, &alongs, &gains, mixed, log_sums, &gradient].map(buffer).into_iter().chain(inputs));

        let (launch, inputs) = prepare(heads, Pass::ByKey);
        let buffers = [buffer(&own), optional(&memory), buffer(&alongs), buffer(log_sums), buffer(&gradient)];
        self.run(launch, buffers.into_iter().chain(inputs));
        HeadGradients { own, memory, gain: self.column_sums(gains) }
    }
}
