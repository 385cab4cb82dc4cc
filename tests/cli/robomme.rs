//! `data import --for planner16`. `tests/peers/write_robomme.py` wrote the toy recordings, with h5py and pyarrow.

use std::sync::Arc;

use lockstep_dataset::{Dataset, Loader, LoaderConfig, Sampling};
use lockstep_subgoal::agent::Agent;
use lockstep_subgoal::encoders::Folders;
use lockstep_subgoal::loaded::Loaded;
use lockstep_subgoal::nodes::{COLUMNS, HasNodes, Node, Subgoal, distance};

use crate::lab::Lab;

const IMPORT: &str = "data import --for planner_tiny --encoder pixels --text-encoder words";

fn lab() -> Lab {
    let lab = Lab::empty();
    lab.copy_in("tests/peers/robomme", "toy");
    lab
}

fn open(lab: &Lab, name: &str) -> Dataset {
    Dataset::open(lab.path(name).to_str().unwrap()).unwrap()
}

fn one_node() -> Sampling {
    lockstep_subgoal::nodes::sampling(1)
}

fn nodes(dataset: &Dataset, id: u64) -> Vec<Arc<Node>> {
    dataset.held_out_episode(id, one_node()).unwrap().nodes().into()
}

#[test]
fn both_layouts_give_the_same_dataset_whole_or_in_parts() {
    let lab = lab();
    lab.ok(&format!("{IMPORT} toy/record_dataset_Toy.h5 --out file"));
    lab.ok(&format!("{IMPORT} toy/lerobot --out lerobot"));
    assert!(lab.ok(&format!("{IMPORT} toy --out parts --parts 2 --part 1")).stdout.contains("this part is done"));
    lab.ok(&format!("{IMPORT} toy --out parts --parts 2 --part 0"));
    let dataset = open(&lab, "file");
    assert!(["lerobot", "parts"].iter().all(|other| open(&lab, other).fingerprint() == dataset.fingerprint()));

    let nodes = nodes(&dataset, 1);
    assert!(nodes.iter().map(|node| (node.frame, node.is_demo, node.begins_step())).eq([
        (0, true, true),
        (4, false, true),
        (8, false, false)
    ]));
    let pick =
        Subgoal { kind: Subgoal::PICK, ordinal: 2, phrase: "pick up the red cube".into(), point: Some([106.0, 74.0]) };
    assert_eq!((&nodes[2].subgoal, nodes[2].state[7]), (&pick, 0.875 + 0.5));
    // Frame 10 is the last, and its action repeats.
    assert_eq!([0, 1, 2, 15].map(|row| nodes[2].actions[COLUMNS * row]), [0.75, 0.8125, 0.875, 0.875]);
    assert!(nodes[2].features.tracks.iter().all(|&track| distance(track, [105.5, 82.5]) < 9.0));

    let config = LoaderConfig {
        seed: 0,
        global_batch: 4,
        slots: 0..4,
        first_step: 0,
        sampling: one_node(),
        augmentation: lockstep_dataset::Augmentation::OFF,
    };
    let mut frames =
        Vec::from_iter(Loader::start(&dataset, config).unwrap().next_batch().unwrap().iter().map(|one| one.frame));
    frames.sort();
    assert_eq!(frames, [4, 4, 8, 8]);
}

#[test]
#[ignore = "needs LOCKSTEP_MODELS"]
fn a_served_model_sees_at_the_resolution_of_its_dataset() {
    let lab = lab();
    let weights = format!("{}/facebook/dinov2-small", std::env::var("LOCKSTEP_MODELS").unwrap());
    lab.call("mkdir -p cache/lockstep/facebook");
    lab.call(&format!("ln -s {weights} cache/lockstep/facebook/"));
    let cache = lab.path("cache");
    let variables = [("XDG_CACHE_HOME", cache.to_str().unwrap()), ("HF_ENDPOINT", "http://127.0.0.1:1")];
    for (data, flag, identity) in
        [("half", "--encoder dinov2_126", "dinov2_126-6d3ba624658c9e27"), ("full", "", "dinov2-6d3ba624658c9e27")]
    {
        let import = format!("data import toy --for planner_tiny --text-encoder words --out {data} {flag}");
        lab.start_with(&import, &variables).finish().exited(0);
        assert_eq!(open(&lab, data).encoder().identity, format!("{identity}+lk-1/4"));
        let [planner, controller] = ["planner", "controller"].map(|model| {
            lab.ok(&format!("train {model}_tiny --data {data} --run {data}-{model} --steps 1 --set device=cpu"));
            lab.ok(&format!("export {data}-{model} --out {data}-{model}-export"));
            Loaded::open(lab.path(&format!("{data}-{model}-export")).to_str().unwrap(), None).unwrap()
        });
        // It refuses an encoder of another identity than the dataset's.
        Agent::new(planner, controller, &Folders { vision: Some(weights.clone().into()), ..Folders::default() }, None)
            .unwrap();
    }
    let part = |flags: &str| {
        let import = format!("data import toy --for planner_tiny --text-encoder words --out parts --parts 2 {flags}");
        lab.start_with(&import, &variables).finish().exited(0)
    };
    part("--part 0 --encoder dinov2_126");
    part("--part 1").says_once(&["imported with other flags"]);
    lab.run("eval full-planner --data half").failed(2, &["other encoders", "--encoder (dinov2)"]);
}

#[test]
fn precomputed_features_take_the_encoders_place() {
    let (lab, import) = (lab(), "data import toy/lerobot --for planner_tiny --encoder precomputed:toy/features");
    lab.ok(&format!("{import} --out data --holdout-ids 0"));
    let dataset = open(&lab, "data");
    assert_eq!(dataset.encoder().identity, "precomputed-eagle+cotracker/4");
    assert_eq!(dataset.tokens("pick up the red cube once").unwrap(), [2.0; 6]);
    let features = &nodes(&dataset, 0)[2].features;
    assert_eq!(
        (features.front_slots(9), features.wrist_slots(9), features.tracks[191]),
        (vec![2.0; 162], vec![-2.0; 162], [108.0, 72.0])
    );
    for model in ["planner", "controller"] {
        lab.ok(&format!("train {model}_tiny --data data --run {model} --steps 1 --set device=cpu"));
        lab.ok(&format!("export {model} --out {model}-export"));
    }
    lab.run("serve planner-export --controller controller-export --port 0").failed(2, &["cannot compute the features"]);
    lab.ok(&format!("{IMPORT} toy --out other"));
    lab.run("eval planner --data other").failed(2, &["other encoders"]);
    lab.run("train planner_tiny --data other --run tuned --init planner").failed(2, &["other encoders"]);

    // What an interrupted import has made of other features is not kept.
    let (file, parts) = ("toy/features/episode_000000.safetensors", "--out parts --holdout-ids 0 --parts 2 --part");
    let own = std::fs::read(lab.path(file)).unwrap();
    lab.write(file, [&own[..own.len() - 1], &[0]].concat());
    lab.ok(&format!("{import} {parts} 0"));
    lab.write(file, own);
    lab.ok(&format!("{import} --out parts --holdout-ids 0"));
    assert_eq!(open(&lab, "parts").fingerprint(), dataset.fingerprint());

    lab.write("toy/features/episode_000001.safetensors", "no tensors");
    lab.run(&format!("{import} --out bad"))
        .failed(2, &["episode_000001.safetensors", "not a safetensors", "--skip-bad"]);
    lab.ok(&format!("{import} --out bad --skip-bad"));
    assert_eq!(lab.json("data inspect bad")["skipped"][0]["episode"], 1);
}

#[test]
fn what_is_not_robommes_is_refused_before_any_download() {
    let lab = lab();
    lab.copy_in("tests/peers/lerobot/png", "arm");
    lab.write("cut.h5", &std::fs::read(lab.path("toy/record_dataset_Toy.h5")).unwrap()[..20_000]);
    lab.write("text.h5", "version https://git-lfs.github.com/spec/v1");
    let refused = [
        ("arm", "--cameras image"),
        ("cut.h5", "cut.h5"),
        ("text.h5", "text.h5"),
        ("absent.h5", "absent.h5"),
        ("s3://bucket/task.h5", "download"),
        ("toy --holdout-ids 7", "only 2 episodes from 0 to 1"),
        ("toy --holdout 2", "left to train on"),
        ("toy --cameras wrist_rgb,front_rgb", "fixed cameras"),
        ("toy --stride 2", "--stride does not apply"),
        ("toy --encoder wan2.2:weights", "use dinov2"),
    ];
    for (arguments, words) in refused {
        let line = format!("data import {arguments} --for planner16 --out data");
        lab.start_with(&line, &[("HF_ENDPOINT", "http://127.0.0.1:1")]).finish().failed(2, &[words]);
    }
    assert!(lab.ok("data import toy --for planner16 --dry-run").stdout.contains("2 episodes, 6 nodes"));
}

#[test]
#[ignore = "needs LOCKSTEP_REAL_DATA"]
fn real_data_episodes_have_their_published_counts_and_agree_between_the_layouts() {
    let real = std::env::var("LOCKSTEP_REAL_DATA").unwrap();
    let (lab, held_out) =
        (Lab::empty(), Vec::from_iter((0..21).filter(|&id| id != 15).map(|id| id.to_string())).join(","));
    lab.ok(&format!("{IMPORT} {real}/robomme/lerobot --out data --holdout-ids {held_out}"));
    assert_eq!(lab.json("data inspect data")["nodes"], 2882);
    let (dataset, mut starts, mut nearest) = (open(&lab, "data"), [0; 5], Vec::new());
    for node in dataset.held_out().into_iter().flat_map(|id| nodes(&dataset, id)).filter(|node| node.begins_step()) {
        starts.iter_mut().zip(node.starts).for_each(|(sum, count)| *sum += count);
        nearest.extend(
            node.subgoal
                .point
                .map(|point| node.features.tracks.iter().map(|&track| distance(track, point)).fold(1e9, f32::min)),
        );
    }
    // Episode 15 has one more static step and one more pick.
    assert_eq!(starts, [17, 53, 7, 39, 13]);
    assert!(nearest.len() == 100 && nearest.iter().all(|&pixels| pixels < 8.0), "{nearest:?}");

    // A second copy, since one episode must be left to train on.
    lab.call("mkdir twice");
    for name in ["a", "b"] {
        lab.call(&format!("ln -s {real}/robomme/hdf5/record_dataset_VideoUnmask.h5 twice/{name}.h5"));
    }
    lab.ok(&format!("{IMPORT} twice --out first"));
    let first = nodes(&open(&lab, "first"), 1006);
    assert_eq!(first.len(), 20);
    for (lossless, node) in first.iter().zip(nodes(&dataset, 13)) {
        assert_eq!((&lossless.subgoal, lossless.starts, lossless.is_demo), (&node.subgoal, node.starts, node.is_demo));
        assert_eq!((&lossless.state, &lossless.actions[..COLUMNS]), (&node.state, &node.actions[..COLUMNS]));
        let levels = lossless.features.image.iter().zip(node.features.image.iter());
        assert!(levels.map(|(a, b)| usize::from(a.abs_diff(*b))).sum::<usize>() < 2 * 3 * 256 * 256);
    }
}
