//! The model and the optimizer against the PyTorch reference.

mod case;

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Tensor};
use lockstep_fact::network::{LOSS_TERMS, Losses, Observation, revive_codes};
use lockstep_nn::{GradientSink, flat, values};
use lockstep_policy::model::Report;
use lockstep_trainer::process_group::ProcessGroup;
use lockstep_trainer::replica::{Gradients, Layout, Replica, Vote};

use case::{Case, cases};

/// The losses, and each parameter's gradient in the order of arrival.
fn differentiate(case: &Case, compute: DType) -> (Losses, Vec<(usize, Vec<f32>)>) {
    let arrived = Arc::new(Mutex::new(Vec::new()));
    let list = arrived.clone();
    let sink: GradientSink = Arc::new(move |index, gradient| list.lock().unwrap().push((index, gradient)));
    let batch = case.batch(0, case.samples());
    let scale = 1.0 / case.samples() as f64;
    let losses = case.backward(&case.weights(compute), &batch, scale, &sink);
    let gradients = arrived.lock().unwrap().drain(..).map(|(index, gradient)| (index, values(gradient))).collect();
    (losses, gradients)
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn parameters_have_the_references_names_and_shapes() {
    for case in cases() {
        assert_eq!(case.model.parameters().len(), case.weight_count());
        case.model.parameters().iter().for_each(|p| assert_eq!(p.shape, case.array(&p.name).1, "{}", p.name));
    }
}

#[test]
fn losses_and_every_gradient_match() {
    for case in cases() {
        let (losses, gradients) = differentiate(&case, DType::F32);
        for (column, term) in LOSS_TERMS.iter().enumerate() {
            case.assert_matches(&format!("loss.{term}"), &values(losses.terms.clone().narrow(1, column, 1)));
        }
        assert_eq!(values(losses.usage.unwrap()), case.values("loss.usage"));
        let mut reached: Vec<usize> = gradients.iter().map(|(index, _)| *index).collect();
        reached.sort();
        assert_eq!(reached, (0..case.model.parameters().len()).collect::<Vec<_>>());
        for (index, gradient) in gradients {
            case.assert_matches(&format!("grad.{}", case.model.parameters()[index].name), &gradient);
        }
    }
}

#[test]
fn a_gpu_writes_the_layers_gradients_to_their_buffers_and_a_cpu_leaves_those_alone() {
    for case in cases() {
        let parameters = case.model.parameters();
        let buffers: Arc<[_]> = parameters.iter().map(|p| flat(vec![f32::NAN; p.elements()], &case.device)).collect();
        let weights = case.weights(DType::F32).with_gradient_buffers(buffers.clone());
        let sink: GradientSink = Arc::new(|_, _| {});
        case.backward(&weights, &case.batch(0, case.samples()), 1.0 / case.samples() as f64, &sink);
        for (parameter, buffer) in parameters.iter().zip(&*buffers).filter(|(p, _)| p.name.contains(".layers.")) {
            let written = values(buffer.clone());
            if case.device == Device::flex() {
                assert!(written.iter().all(|value| value.is_nan()), "{}", parameter.name);
            } else {
                case.assert_matches(&format!("grad.{}", parameter.name), &written);
            }
        }
    }
}

#[test]
fn gradients_leave_layer_by_layer_so_that_they_can_travel_during_backward() {
    for case in cases() {
        let gradients = differentiate(&case, DType::F32).1;
        let names = gradients.iter().map(|(index, _)| &case.model.parameters()[*index].name);
        let mut layers: Vec<usize> =
            names.filter_map(|name| name.strip_prefix("coarse.layers.")?.split('.').next()?.parse().ok()).collect();
        layers.dedup();
        assert_eq!(layers, (0..case.model.config().layers).rev().collect::<Vec<_>>());
    }
}

#[test]
fn bf16_rounds_the_coarse_stage_and_leaves_the_quantiser_exact() {
    for case in cases() {
        let (losses, gradients) = differentiate(&case, DType::BF16);
        let term = |column| values(losses.terms.clone().narrow(1, column, 1));
        case.assert_matches("loss.vq", &term(4));
        let total = case.values("loss.total");
        assert!(distance(&term(0), &total) < 0.01 * distance(&total, &vec![0.0; total.len()]));

        let name = |index: usize| format!("grad.{}", case.model.parameters()[index].name);
        let theirs: Vec<f32> = gradients.iter().flat_map(|(index, _)| case.values(&name(*index))).collect();
        let ours: Vec<f32> = gradients.into_iter().flat_map(|(_, gradient)| gradient).collect();
        let error = distance(&ours, &theirs) / distance(&theirs, &vec![0.0; theirs.len()]);
        assert!((1e-4..0.03).contains(&error), "the gradient is off by {error}");
    }
}

#[test]
fn the_sampler_matches() {
    for case in cases() {
        let model = &case.model;
        let weights = case.weights(DType::F32);
        let batch = case.batch(0, case.samples());
        let Observation { latent, state, .. } = batch.observation.clone();
        let online = Observation {
            latent: latent.map(|latent| latent.narrow(1, 0, 1)),
            state: state.narrow(1, 0, 1),
            ..batch.observation
        };
        let window = |index| case.tensor::<6>("extra.tactile").narrow(2, index, 1).squeeze_dim(2);
        let windows: Vec<Tensor<5>> = (0..model.config().offsets().len()).map(window).collect();

        let plan = model.plan(&weights, &online, case.tensor("extra.noise"));
        let mut chunk = model.coarse_to_zero(&weights, &plan);
        for (window, offset) in windows.iter().zip(model.config().offsets()) {
            chunk = model.refine(&weights, &plan, window.clone(), offset, chunk);
            case.assert_matches(&format!("sample.refined_{offset}"), &values(chunk.clone()));
        }
        let predicted = model.predict(&weights, &online, case.tensor("extra.noise"), windows);
        case.assert_matches("sample.coarse_only", &values(predicted.coarse_only));
        case.assert_matches("sample.future_state", &values(predicted.future_state));
        case.assert_matches("sample.coarse_to_zero", &values(predicted.coarse_to_zero));
        case.assert_matches("sample.cascade", &values(predicted.cascade));
    }
}

#[test]
fn revival_matches() {
    for case in cases() {
        let mut codebook = case.values("force.vq.codebook");
        let usage: Vec<u64> = case.values("extra.revive_usage").into_iter().map(|count| count as u64).collect();
        revive_codes(&mut codebook, &usage, &case.values("extra.revive_noise"));
        case.assert_matches("revive.codebook", &codebook);
    }
}

/// Through the trainer's own accumulation and optimizer, one sample at a time and in many buckets.
#[test]
fn five_optimizer_steps_match() {
    for case in cases() {
        let parameters = case.model.parameters();
        let recipe = &case.recipe;
        let samples = case.samples();
        let lr_ratio = |name: &str| {
            if name.starts_with("force.") { recipe.of_family["force_lr_ratio"].as_f64().unwrap() } else { 1.0 }
        };
        let mut replica = Replica::new(
            Layout::new(parameters, 0.05),
            ProcessGroup::alone(&case.device).unwrap(),
            &case.device,
            |p| lr_ratio(&p.name),
        );
        replica.set_weights(|parameter| case.values(&parameter.name));

        let (mut losses, mut rates) = (Vec::new(), Vec::new());
        for (index, scale) in case.values("extra.loss_scale").into_iter().enumerate() {
            let weights = replica.weights(DType::F32);
            let pass = |sample, gradients: &Gradients| {
                let share = f64::from(scale) / samples as f64;
                let Losses { terms, usage } =
                    gradients.collect(|sink| case.backward(&weights, &case.batch(sample, 1), share, sink));
                Report { losses: terms, counts: usage }
            };
            let totals = replica.backward(samples, pass, || Vote::Continue, || {}).unwrap();
            let lr = recipe.lr_at(index as u64 + 1, case.steps);
            let norm = case.values("train.grad_norm")[index];
            assert!((totals.grad_norm / f64::from(norm) - 1.0).abs() < 1e-4, "{} against {norm}", totals.grad_norm);
            assert_eq!(replica.update(recipe, lr, totals.grad_norm).unwrap(), index != 2);
            losses.push(totals.losses[0] as f32);
            rates.push(lr as f32);
        }
        case.assert_matches("train.loss", &losses);
        case.assert_matches("train.lr", &rates);
        for (index, parameter) in parameters.iter().enumerate() {
            let (before, after) = (case.values(&parameter.name), case.values(&format!("final.{}", parameter.name)));
            let (error, update) =
                (distance(&values(replica.master(index).unwrap()), &after), distance(&before, &after));
            assert!(error <= 0.01 * update, "{} is off by {error} after an update of {update}", parameter.name);
        }
    }
}
