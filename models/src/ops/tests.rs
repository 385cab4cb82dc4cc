//! The CPU loops against their twins. The reference test checks the former against PyTorch, and GPUs run the latter.

use burn::tensor::{Device, Tensor};

use super::{HIDDEN, host, plain};
use crate::{tensor, values};

fn wave<const D: usize>(shape: [usize; D], rate: f32, height: f32) -> Tensor<D> {
    let values = (0..shape.iter().product::<usize>()).map(|i| (i as f32 * rate).sin() * height + 0.3).collect();
    tensor(values, shape, &Device::flex())
}

#[track_caller]
fn assert_close<const D: usize>(ours: Tensor<D>, twin: Tensor<D>) {
    assert_eq!(ours.dims(), twin.dims());
    for (ours, twin) in values(ours).into_iter().zip(values(twin)) {
        assert!((ours - twin).abs() <= 3e-6 * twin.abs().max(1.0), "{ours} against {twin}");
    }
}

#[test]
fn gelu_matches_its_twin() {
    let (x, dy) = (wave([7, 53], 0.37, 12.0), wave([7, 53], 1.3, 1.0));
    assert_close(host::gelu(x.clone()), plain::gelu(x.clone()));
    assert_close(host::gelu_backward(x.clone(), dy.clone()), plain::gelu_backward(x, dy));
}

#[test]
fn norms_match_their_twins() {
    for (centred, width) in [(true, 5), (true, 53), (false, 16), (false, 53)] {
        let (x, dy) = (wave([7, width], 0.9, 3.0), wave([7, width], 1.3, 1.0));
        assert_close(host::norm(x.clone(), centred), plain::norm(x.clone(), centred));
        assert_close(host::norm_backward(x.clone(), dy.clone(), centred), plain::norm_backward(x, dy, centred));
    }
}

#[test]
fn softmax_matches_its_twin_and_gives_hidden_keys_nothing() {
    for masks in [1, 2] {
        let hidden = (0..masks * 5 * 37).map(|i| if i % 3 == 1 { HIDDEN } else { 0.0 }).collect();
        let mask = tensor(hidden, [masks, 1, 5, 37], &Device::flex());
        let (scores, dy) = (wave([2, 3, 5, 37], 0.37, 9.0), wave([2, 3, 5, 37], 1.3, 1.0));
        let y = host::softmax(scores.clone(), mask.clone());
        assert_eq!(values(y.clone())[1], 0.0);
        assert_close(y.clone(), plain::softmax(scores, mask));
        assert_close(host::softmax_backward(dy.clone(), y.clone()), plain::softmax_backward(dy, y));
    }
}

#[test]
fn loops_read_views_and_leave_their_parent_alone() {
    let parent = wave([6, 20], 0.37, 2.0);
    let before = values(parent.clone());
    for view in [parent.clone().narrow(0, 0, 2), parent.clone().narrow(0, 3, 2), parent.clone().transpose()] {
        assert_close(host::gelu_backward(view.clone(), view.clone()), plain::gelu_backward(view.clone(), view));
    }
    assert_eq!(values(parent), before);
}

#[test]
fn a_nan_is_not_swallowed() {
    let x = tensor(vec![0.0, f32::NAN, 1.0], [1, 3], &Device::flex());
    assert!(values(host::gelu(x.clone()))[1].is_nan());
    let mask = Tensor::zeros([1, 1, 1, 3], &Device::flex());
    assert!(values(host::softmax(x.unsqueeze(), mask)).iter().all(|y| y.is_nan()));
}
