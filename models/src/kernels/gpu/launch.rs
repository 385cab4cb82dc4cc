//! What to compile, and how to start a kernel of it.

use burn::tensor::{DType, Tensor};

use super::{Gpu, flat};

const COMMON: &str = include_str!("source/common.cu");

/// One compilation. Sizes that vary from call to call are arguments instead.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Module {
    /// `rows`, `optimizer` or `attention`.
    pub(super) name: &'static str,
    pub(super) files: &'static [&'static str],
    pub(super) dtype: DType,
    pub(super) constants: Vec<(&'static str, usize)>,
}

impl Module {
    pub fn source(&self) -> String {
        let constants: String =
            self.constants.iter().map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect();
        let element = if self.dtype == DType::BF16 { "bf16" } else { "float" };
        format!("// {}\n{constants}{COMMON}using T = {element};\n{}", self.name, self.files.concat())
    }
}

/// How many values of a row move together.
pub fn pack(width: usize) -> (&'static str, usize) {
    ("V", if width.is_multiple_of(4) { 4 } else { 1 })
}

pub struct Launch {
    pub module: Module,
    pub kernel: &'static str,
    pub grid: [usize; 3],
    pub block: [usize; 2],
    pub shared_bytes: usize,
}

#[derive(Clone)]
pub enum Argument {
    Buffer(Box<Tensor<1>>),
    /// A number, a null pointer, or a structure of 32-bit fields.
    Words(Vec<u32>),
}

pub fn buffer<const D: usize>(x: &Tensor<D>) -> Argument {
    Argument::Buffer(flat(x).into())
}

pub fn optional<const D: usize>(x: &Option<Tensor<D>>) -> Argument {
    x.as_ref().map_or(Argument::Words(vec![0, 0]), buffer)
}

pub fn integers<const N: usize>(values: [usize; N]) -> Argument {
    Argument::Words(values.map(|value| value as u32).into())
}

impl Gpu {
    pub(super) fn run(&self, launch: Launch, arguments: impl IntoIterator<Item = Argument>) {
        let (driver, mut buffers) = (self.driver, Vec::new());
        let known = arguments.into_iter().map(|argument| match argument {
            Argument::Buffer(buffer) => {
                buffers.push(*buffer);
                None
            }
            Argument::Words(words) => Some(words),
        });
        let known: Vec<_> = known.collect();
        let work = move |stream, addresses: &[u64]| {
            let mut pointers = addresses.iter().map(|&address| vec![address as u32, (address >> 32) as u32]);
            let arguments: Vec<_> = known.into_iter().filter_map(|words| words.or_else(|| pointers.next())).collect();
            driver.launch(stream, &launch, &arguments).map_err(|cause| format!("{}: {cause}", launch.kernel))
        };
        driver.enqueue(buffers, Box::new(work));
    }
}
