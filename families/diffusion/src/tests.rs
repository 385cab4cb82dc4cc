//! What LeRobot has no counterpart of. `tests/lerobot.rs` has the rest.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device};
use lockstep_dataset::{Mixture, Random, Sample, Scale, SynthOptions, synth};
use lockstep_nn::{GradientSink, Init, Parameter, Weights, flat, values};
use lockstep_policy::family::{Earlier, ModelConfig};
use lockstep_policy::model::{MicroBatch, Model};
use validator::Validate;

use crate::{BackboneNorm, BetaSchedule, DiffusionConfig, Sampler};

fn small() -> DiffusionConfig {
    let sizes = DiffusionConfig { horizon: 3, trajectory: 8, state: 2, action: 3, ..Default::default() };
    DiffusionConfig { channels: vec![16, 16], step_dim: 8, keypoints: 2, sampler_steps: 4, ..sizes }
}

fn drawn(count: usize, purpose: &str) -> Vec<f32> {
    let mut random = Random::new(0, 0, 0, purpose);
    (0..count).map(|_| random.between(-1.0, 1.0)).collect()
}

fn masters(model: &dyn Model) -> Vec<Vec<f32>> {
    let first = |parameter: &Parameter| match parameter.init {
        Init::Constant(value) => vec![value; parameter.elements()],
        Init::Uniform(by) | Init::Normal(by) => {
            drawn(parameter.elements(), &parameter.name).iter().map(|value| by * value).collect()
        }
    };
    model.parameters().iter().map(first).collect()
}

fn weights(model: &dyn Model, masters: Vec<Vec<f32>>) -> Weights {
    let masters = masters.into_iter().map(|values| flat(values, &Device::flex()));
    Weights::new(model.parameters(), masters.collect(), DType::F32)
}

fn sample(model: &dyn Model) -> Sample {
    let sampling = model.sampling();
    let pixels = sampling.images.map_or(0, |images| sampling.history * images.length());
    Sample {
        state: drawn(sampling.history * sampling.width, "state"),
        target: drawn(2 * sampling.horizon * sampling.width, "target"),
        images: drawn(pixels, "images").iter().map(|value| (128.0 + 127.0 * value) as u8).collect(),
        action_mask: vec![1.0; sampling.width],
        real_rows: sampling.horizon,
        ..Sample::default()
    }
}

fn at_step(samples: &[Sample], step: u64) -> MicroBatch<'_> {
    MicroBatch { samples, seed: 0, step, first_slot: 0 }
}

fn loss(model: &dyn Model, weights: &Weights, sample: &Sample) -> Vec<f32> {
    values(model.losses(weights, &model.batch(at_step(std::slice::from_ref(sample), 1)).upload(&Device::flex())))
}

fn actions(model: &dyn Model, weights: &Weights, sample: &Sample) -> Vec<f32> {
    let actor = model.actor().unwrap();
    actor.act(weights, std::slice::from_ref(sample), drawn(actor.noise_length(), "noise"))
}

#[test]
fn the_defaults_have_as_many_parameters_as_lerobots() {
    let images = DiffusionConfig { cameras: 1, image_size: [96, 96], ..Default::default() };
    let model = DiffusionConfig { state: 2, action: 2, ..images }.build();
    // Without the running means and variances of ResNet-18's 4,800 channels.
    assert_eq!(model.parameter_count() - 2 * 4800, 262_709_026);
}

#[test]
fn any_horizon_and_history_give_a_chunk_of_that_many_rows() {
    for (horizon, history, length) in [(1, 1, 8), (7, 2, 8), (8, 2, 12), (3, 32, 36), (255, 2, 256)] {
        let config = DiffusionConfig { horizon, history, ..small() };
        assert_eq!((config.validate(), config.check()), (Ok(()), Ok(())));
        let model = config.build();
        assert_eq!((model.sampling().horizon, model.sampling().lead), (length, history - 1));
        let scored = model.actor().unwrap().signature().sampling();
        assert_eq!((scored.horizon, scored.lead), (horizon, 0));
        assert_eq!(actions(&*model, &weights(&*model, masters(&*model)), &sample(&*model)).len(), horizon * 3);
    }
}

#[test]
fn a_column_that_the_robot_lacks_has_no_say() {
    for sampler in [Sampler::Ddpm, Sampler::Ddim] {
        let model = DiffusionConfig { sampler, ..small() }.build();
        let mut changed = masters(&*model);
        for (parameter, values) in model.parameters().iter().zip(&mut changed) {
            if model.input_layers().action.contains(&&*parameter.name) {
                values.chunks_mut(parameter.shape[2]).skip(1).step_by(3).for_each(|kernel| kernel.fill(5.0));
            } else if parameter.name == "unet.final_conv.1.bias" {
                values[1] = 5.0;
            }
        }
        let both = [masters(&*model), changed].map(|masters| weights(&*model, masters));
        let results =
            |sample: &Sample| both.each_ref().map(|of| (loss(&*model, of, sample), actions(&*model, of, sample)));
        let [before, after] = results(&Sample { action_mask: vec![1.0, 0.0, 1.0], ..sample(&*model) });
        assert_eq!(before, after);
        let [before, after] = results(&sample(&*model));
        assert!(before.0 != after.0 && before.1[0] != after.1[0]);
    }
}

#[test]
fn crops_move_in_training_alone() {
    let config = DiffusionConfig { cameras: 1, image_size: [12, 12], crop_size: [4, 4], ..small() };
    let images = |random_crop, step| {
        let model = DiffusionConfig { random_crop, ..config.clone() }.build();
        values(model.batch(at_step(&[sample(&*model)], step)).upload(&Device::flex()).flat("images"))
    };
    assert_eq!(images(true, 0), images(false, 1));
    assert_eq!(images(true, 1), images(true, 1));
    assert!(images(true, 1) != images(true, 0) && images(true, 1) != images(true, 2));
}

#[test]
fn gradients_arrive_from_the_last_block_to_the_first() {
    let model = small().build();
    let arrived = Arc::new(Mutex::new(Vec::new()));
    let list = arrived.clone();
    let sink: GradientSink = Arc::new(move |index, _| list.lock().unwrap().push(index));
    let batch = model.batch(at_step(&[sample(&*model)], 1)).upload(&Device::flex());
    model.backward(0, &weights(&*model, masters(&*model)), &batch, 1.0, &sink);
    let mut arrived = arrived.lock().unwrap().clone();
    assert_eq!(arrived.len(), model.parameters().len());
    arrived.retain(|&index| model.parameters()[index].name.ends_with("block.0.weight"));
    assert!(arrived.len() == 17 && arrived.iter().rev().is_sorted(), "{arrived:?}");
}

#[test]
fn sampler_steps_can_be_changed_up_to_the_timesteps() {
    let model = small().build();
    let weights = weights(&*model, masters(&*model));
    let [two, all] = [2, 500].map(|steps| model.with_sampler_steps(steps).unwrap());
    assert_eq!([&two, &all].map(|model| model.actor().unwrap().sampler_steps()), [Some(2), Some(100)]);
    assert_ne!(actions(&*two, &weights, &sample(&*model)), actions(&*model, &weights, &sample(&*model)));
}

#[test]
fn lerobot_has_no_model_of_the_state_alone() {
    assert!(small().build().lerobot().is_none());
    assert!(DiffusionConfig { environment: 1, ..small() }.build().lerobot().is_some());
}

#[test]
fn keys_that_do_not_go_together_are_refused() {
    let sees = || DiffusionConfig { cameras: 1, image_size: [48, 64], ..small() };
    let noisy = DiffusionConfig { beta_schedule: BetaSchedule::Linear, timesteps: 1000, beta_end: 0.9, ..small() };
    for (config, key) in [
        (DiffusionConfig { horizon: 256, ..small() }, "model.horizon"),
        (DiffusionConfig { channels: vec![], ..small() }, "model.channels"),
        (DiffusionConfig { channels: vec![16, 20], ..small() }, "model.channels"),
        (DiffusionConfig { channels: vec![12], groups: 4, ..small() }, "model.channels"),
        (DiffusionConfig { kernel: 4, ..small() }, "model.kernel"),
        (DiffusionConfig { step_dim: 9, ..small() }, "model.step_dim"),
        (DiffusionConfig { state: 0, ..small() }, "model.state"),
        (DiffusionConfig { sampler_steps: 101, ..small() }, "model.sampler_steps"),
        (DiffusionConfig { beta_schedule: BetaSchedule::Sigmoid, sampler: Sampler::Ddim, ..small() }, "model.sampler"),
        (DiffusionConfig { crop_size: [32, 32], ..sees() }, "model.image_size"),
        (noisy, "model.beta_end"),
        (DiffusionConfig { resize: [0, 9], ..sees() }, "model.resize"),
        (DiffusionConfig { crop_size: [49, 9], ..sees() }, "model.crop_size"),
        (DiffusionConfig { crop_size: [9, 9], crop_ratio: 0.9, ..sees() }, "model.crop_size"),
        (DiffusionConfig { resize: [1, 9], crop_ratio: 0.9, ..sees() }, "model.crop_ratio"),
        (DiffusionConfig { backbone_norm: BackboneNorm::Group, ..sees() }, "model.backbone_norm"),
    ] {
        assert_eq!(config.check().unwrap_err().0, key);
    }
    let flat = DiffusionConfig { image_std: [1.0, 0.0, 1.0], ..sees() };
    assert_eq!(Vec::from_iter(flat.validate().unwrap_err().errors().keys()), ["image_std"]);
}

#[test]
fn sizes_and_the_clipping_range_follow_the_data_and_the_earlier_weights() {
    let folder = tempfile::tempdir().unwrap();
    let options = SynthOptions { episodes: 1, seed: 0, holdout: None, stride: 1 };
    let dataset = synth(folder.path().to_str().unwrap(), &options, &|_, _| {}).unwrap().on_scale(Scale::Extremes);
    let mixture = Mixture::from(&dataset);
    let fresh = DiffusionConfig { max_image_side: 40, ..small() }.for_data(&mixture, None);
    assert_eq!((fresh.cameras, fresh.image_size, fresh.clip_range), (3, [20, 40], 1.0));
    fresh.check_fits(&mixture).unwrap();

    let then = DiffusionConfig { action: 99, cameras: 1, image_size: [30, 30], clip_range: 1.5, ..fresh.clone() };
    let after = |is_resume| small().for_data(&mixture, Some(Earlier { config: then.clone(), is_resume }));
    assert_eq!((after(true).features(), after(true).clip_range), (then.features(), 1.5));
    assert_eq!(after(false).features(), DiffusionConfig { cameras: 3, ..then.clone() }.features());
    let narrow = DiffusionConfig { action: 1, ..fresh.clone() };
    assert!(narrow.check_fits(&mixture).unwrap_err().to_string().contains("model.action"));

    // On the scale of a policy that has seen half of each column's range, actions reach twice as far.
    let mut units = dataset.units();
    for range in &mut units.statistics.action.ranges {
        let quarter = (range.high - range.low) / 4.0;
        (range.low, range.high) = (range.low + quarter, range.high - quarter);
    }
    let mixture = Mixture::from(&dataset.scaled_as(&units, true));
    assert!(fresh.check_fits(&mixture).unwrap_err().to_string().contains("--set model.clip_range=2"));
    let tuned = small().for_data(&mixture, Some(Earlier { config: fresh, is_resume: false }));
    assert_eq!(tuned.clip_range, 2.0);
    tuned.check_fits(&mixture).unwrap();
}
