use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;
use lockstep_nn::ops::detach;
use lockstep_nn::values;

use super::*;
use crate::testing::{drawn, furthest, on_cpu, weights};

#[test]
fn the_full_size_has_the_parameters_of_gr00ts_transformer_and_of_the_conditioning() {
    let controller = Controller::new(ControllerConfig::default());
    let count = |of_subgoal: bool| -> usize {
        let is_counted = |p: &&Parameter| p.name.starts_with("dit.") && p.name.contains(".subgoal.") == of_subgoal;
        controller.parameters().iter().filter(is_counted).map(Parameter::elements).sum()
    };
    assert_eq!([count(false), count(true)], [1_091_722_240, 42_065_920]);
}

fn small() -> ControllerConfig {
    ControllerConfig {
        dim: 16,
        layers: 4,
        heads: 2,
        hidden: 8,
        vision_dim: 6,
        text_dim: 5,
        memory_dim: 8,
        ..Default::default()
    }
}

/// Two samples with a point each.
fn situations() -> Situation<Tensor<1>> {
    let lengths =
        [SLOTS * 6, SLOTS * 6, TEXT_TOKENS * 5, TEXT_TOKENS, COLUMNS, 23 + 5, 1, 32, SLOTS, FOVEA * FOVEA * 3];
    let seen = Situation::from_parts(lengths.map(|length| on_cpu(drawn(2 * length, length))));
    let ones = |count| on_cpu(vec![1.0; count]);
    Situation { text_mask: ones(2 * TEXT_TOKENS), has_point: ones(2), mark: seen.mark.clone().abs(), ..seen }
}

#[test]
fn only_the_shortcut_lets_a_new_head_heed_the_points_coordinates() {
    for shortcut in [false, true] {
        let controller = Controller::new(ControllerConfig { octaves: 0, shortcut, ..small() });
        let [here, there] = [1, 2].map(|seed| {
            let seen = Situation { point: on_cpu(drawn(2 * 2, seed)), ..situations() };
            let noise = on_cpu(drawn(2 * HORIZON * COLUMNS, 0));
            values(controller.sample(&weights(controller.parameters(), 0.0), seen, noise))
        });
        assert_eq!(furthest(&here, &there) > 1e-3, shortcut);
    }
}

#[test]
fn one_step_from_noise_reaches_the_actions_whose_loss_is_zero() {
    for predicts in [PredictionType::Velocity, PredictionType::Actions] {
        let config = ControllerConfig { predicts, flow_steps: 1, temperature: 0.5, huber_delta: 0.1, ..small() };
        let controller = Controller::new(config);
        let w = weights(controller.parameters(), 0.1);
        let noise = on_cpu(drawn(2 * HORIZON * COLUMNS, 0));
        let actions = controller.sample(&w, situations(), noise.clone()).reshape([2 * HORIZON * COLUMNS]);
        let losses = |off_by: f32| {
            let flow = [actions.clone() + off_by, noise.clone() * 0.5, on_cpu(vec![0.0; 2])];
            values(controller.losses(&w, situations(), flow, None))
        };
        assert!(furthest(&losses(0.0), &[0.0; 2]) < 1e-5);
        assert!(furthest(&losses(0.24), &[0.26 - 0.1; 2]) < 1e-5);
    }
}

#[test]
fn a_new_head_ignores_a_subgoal_whose_fovea_is_masked_and_a_trained_one_does_not() {
    let controller = Controller::new(small());
    let actions = |shake: f32, subgoal: usize| {
        let [front, wrist, text, state] = [SLOTS * 6, SLOTS * 6, TEXT_TOKENS * 5, COLUMNS].map(|count| drawn(count, 0));
        let [step, point, mark, fovea] = [23 + 5, 32, SLOTS, FOVEA * FOVEA * 3].map(|count| drawn(count, subgoal));
        let (text_mask, mark) = (vec![1.0; TEXT_TOKENS], mark.into_iter().map(f32::abs).collect());
        let seen = Situation { front, wrist, text, text_mask, state, step, has_point: vec![0.0], point, mark, fovea };
        let seen = Situation::from_parts(seen.into_parts().map(on_cpu));
        let noise = on_cpu(drawn(HORIZON * COLUMNS, 0));
        values(controller.sample(&weights(controller.parameters(), shake), seen, noise))
    };
    assert_eq!(actions(0.0, 1), actions(0.0, 2));
    assert!(furthest(&actions(0.1, 1), &actions(0.1, 2)) > 1e-3);
}

#[test]
fn windows_make_a_strided_convolution_and_have_its_gradient() {
    for (side, padding) in [(8, 1), (6, 2)] {
        let (x, kernel) = (on_cpu(drawn(2 * side * side * 3, 0)), on_cpu(drawn(4 * 27, 1)));
        let outcome = |convolve: &dyn Fn(Tensor<1>) -> Tensor<2>| {
            let leaf = x.clone().autodiff().require_grad();
            let y = convolve(leaf.clone());
            [values(detach(&y)), values(leaf.grad(&y.square().sum().backward()).unwrap())].concat()
        };
        let ours =
            outcome(&|x| fovea::windows(in_rows(x, 3), side, padding).matmul(in_rows(kernel.clone(), 27).transpose()));
        let burns = outcome(&|x| {
            let [x, kernel] =
                [x.reshape([2, side, side, 3]), kernel.clone().reshape([4, 3, 3, 3])].map(|t| t.permute([0, 3, 1, 2]));
            rows(conv2d(x, kernel, None, ConvOptions::new([2, 2], [padding; 2], [1, 1], 1)).permute([0, 2, 3, 1]))
        });
        assert!(furthest(&ours, &burns) < 1e-4);
    }
}
