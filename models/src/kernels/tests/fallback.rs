//! What a run uses, and says, when a fast path fails its check at start-up. The CPU's kernels stand in for a GPU's.

use std::cell::Cell;

use burn::tensor::{DType, Device, Tensor};

use super::trial;
use crate::Stage;
use crate::kernels::adopt::adopt;
use crate::kernels::compare::Family;
use crate::kernels::host::Host;
use crate::kernels::{AdamStep, Attended, Attention, HeadGradients, Heads, Kernels, Optimizer};

const FAST: Kernels = Kernels { optimizer: &Nudged, ..Kernels::all(&Host) };
const STAGES: [Stage; 2] =
    [Stage { dim: 32, heads: 2, dtype: DType::F32 }, Stage { dim: 48, heads: 2, dtype: DType::F32 }];

/// Off by less than the tolerance. The CPU's own optimizer has the twin's very bits, and so could not be told from it.
struct Nudged;

impl Optimizer for Nudged {
    fn squares(&self, gradient: Tensor<2>) -> Tensor<1> {
        Host.squares(gradient) * 1.000_001
    }

    fn adamw(&self, state: [Tensor<2>; 3], gradient: Tensor<2>, rates: Tensor<2>, step: AdamStep) -> [Tensor<2>; 3] {
        Host.adamw(state, gradient, rates, step)
    }
}

/// Multiplies one gradient by a factor, and only at the second stage's size.
struct Wrong(f32);

impl Attention for Wrong {
    fn attend(&self, heads: &Heads) -> Attended {
        Host.attend(heads)
    }

    fn attend_backward(&self, heads: &Heads, attended: &Attended, gradient: Tensor<2>) -> HeadGradients {
        let right = Host.attend_backward(heads, attended, gradient);
        let factor = if heads.dim() == STAGES[1].dim { self.0 } else { 1.0 };
        HeadGradients { gain: right.gain * factor, ..right }
    }
}

/// Tells them apart by how they round.
#[track_caller]
fn assert_twins_only_for(kernels: Kernels, failed: Option<Family>) {
    for family in Family::ALL {
        let [used, fast, twin] =
            [kernels, FAST, Kernels::PLAIN].map(|kernels| trial(kernels, DType::F32, (48, 2)).results(family));
        assert!(fast != twin && used == if failed == Some(family) { twin } else { fast }, "{}", family.name());
    }
}

#[test]
fn fast_paths_that_agree_are_used() {
    let (kernels, warnings) = adopt(|_| Ok(FAST), || None, &Device::flex(), &STAGES, false);
    assert_eq!(warnings, [""; 0]);
    assert_twins_only_for(kernels, None);
}

#[test]
fn a_fast_path_that_disagrees_is_named_and_its_twin_is_used() {
    for attention in [&Wrong(1.001), &Wrong(f32::NAN)] {
        let (kernels, warnings) =
            adopt(|_| Ok(Kernels { attention, ..FAST }), || None, &Device::flex(), &STAGES, false);
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.starts_with("fused attention: the gain's gradient in f32 at width 48 gave "), "{warning}");
        assert!(warning.ends_with("; the plain twins run instead, and slower"), "{warning}");
        assert_twins_only_for(kernels, Some(Family::Attention));
    }
}

#[test]
fn a_missing_library_costs_only_its_own_family() {
    let offer = |family| if family == Family::Rows { Err("no library".into()) } else { Ok(FAST) };
    let (kernels, warnings) = adopt(offer, || None, &Device::flex(), &STAGES, false);
    assert_eq!(warnings, ["fused norms and GELU: no library; the plain twins run instead, and slower"]);
    assert_twins_only_for(kernels, Some(Family::Rows));
}

#[test]
fn a_failed_launch_counts_even_if_the_results_agree() {
    let failure = Cell::new(Some("no launch".into()));
    let (kernels, warnings) = adopt(|_| Ok(FAST), || failure.take(), &Device::flex(), &STAGES, false);
    assert_eq!(warnings, ["fused products: no launch; the plain twins run instead, and slower"]);
    assert_twins_only_for(kernels, Some(Family::Products));
}
