//! FACT reads real cameras through a pretrained backbone.

use lockstep_serving::{Observation, RgbImage};
use safetensors::SafeTensors;

use crate::exporting::{load, read_json};
use crate::lab::{Lab, train};
use crate::recordings::{PLAIN, Recording, wave};

const SMALL: &str = "--set model.use_backbone=true --set model.blocks=1 --set batch.global=2 --set checkpoint.every=0";

fn with_camera(flags: &str) -> Lab {
    let lab = Lab::empty();
    let brightness = |episode, row| (128.0 + 8.0 * wave(episode, row)) as u8;
    Recording { tasks: &["move"; 2], camera: Some(&brightness), ..PLAIN }.import(
        &lab,
        "data",
        &format!("--holdout 0 {flags}"),
    );
    lab
}

fn published() -> String {
    format!("{}/timm/resnet18.a1_in1k", std::env::var("LOCKSTEP_MODELS").unwrap())
}

fn tensor(file: impl AsRef<std::path::Path>, name: &str) -> Vec<u8> {
    SafeTensors::deserialize(&std::fs::read(file).unwrap()).unwrap().tensor(name).unwrap().data().into()
}

#[test]
fn the_large_presets_have_a_backbone_only_for_real_cameras() {
    let (real, synthetic) = (with_camera(""), Lab::new());
    // ResNet-18 has 11.19 M, and the projection of its 512 channels 0.25 M more than that of a patch.
    for (lab, preset, added) in
        [(&real, "fact_small", 11.43), (&real, "fact_tiny", 0.0), (&synthetic, "fact_small", 0.0)]
    {
        let [by_default, without] = ["backbone_weights=", "use_backbone=false"].map(|setting| {
            let report = lab.ok(&format!("check {preset} --data data --run run --set model.{setting}")).stdout;
            report.split_whitespace().nth(2).unwrap().parse::<f64>().unwrap()
        });
        assert!((by_default - without - added).abs() < 0.1, "{preset} has {by_default} M, and {without} M without");
    }
    real.run("train fact_small --data data --run run --set model.backbone_weights=absent").failed(2, &["absent"]);
    assert!(!real.path("run").exists());
}

#[test]
fn a_dataset_without_images_names_both_cures() {
    let lab = with_camera("--image-size 0");
    lab.run("train fact_small --data data --run run").failed(2, &["lockstep data import", "model.use_backbone=false"]);
    lab.ok("check fact_small --data data --run run --set model.use_backbone=false");
}

#[test]
#[ignore = "needs LOCKSTEP_MODELS"]
fn the_backbone_begins_as_published_learns_alike_on_any_ranks_and_is_needed_only_once() {
    let lab = with_camera("");
    lab.call(&format!("cp -r {} resnet", published()));
    let flags = format!("{SMALL} --steps 3 --set model.backbone_weights=resnet");
    lab.train("alone", &flags).says_once(&["with ResNet-18", "pretrained tensors"]);
    lab.train("run", &format!("{flags} --ranks 2 --stop-at 1"));
    lab.call("rm -r resnet");
    lab.train("run", &flags);
    lab.assert_same("alone", "run");
    assert_eq!(lab.json("replay alone --step 2")["exact"], true);

    lab.ok("export run --step 0 --out first");
    lab.ok("export run --out policy");
    assert_eq!(read_json(&lab, "policy/config.json")["model"]["reads_images"], true);
    let is_published = |export: &str, name: &str| {
        tensor(lab.path(&format!("{export}/model.safetensors")), &format!("coarse.backbone.{name}"))
            == tensor(format!("{}/model.safetensors", published()), name)
    };
    assert!(is_published("first", "conv1.weight") && !is_published("policy", "conv1.weight"));
    assert!(["bn1.weight", "bn1.running_var"].iter().all(|name| is_published("policy", name)));

    let policy = load(&lab, "policy").unwrap();
    let seeing = |brightness: u8| {
        let cameras =
            vec![(policy.robot().cameras[0].name.clone(), RgbImage::from_pixel(64, 48, [brightness; 3].into()))];
        let state = vec![0.0; policy.robot().state_names.len()];
        policy.plan(&Observation { cameras, state, ..Observation::default() }).unwrap().actions().to_vec()
    };
    assert_ne!(seeing(20), seeing(230));
    lab.ok(&train("tuned", "--init policy --steps 1 --set batch.global=2 --set model.blocks=1"))
        .says_once(&["tensors new: 0"]);
}

#[test]
#[ignore = "needs LOCKSTEP_MODELS"]
fn fine_tuning_can_give_a_policy_of_pixels_a_backbone() {
    let lab = with_camera("");
    lab.train("pixels", "--steps 1");
    let commit = "a".repeat(40);
    lab.write("cache/lockstep/lab/resnet/commit", &commit);
    lab.call(&format!("cp {}/model.safetensors cache/lockstep/lab/resnet", published()));
    let line = train("run", &format!("{SMALL} --init pixels --steps 1 --set model.backbone_weights=hf://lab/resnet"));
    lab.start_with(&line, &[("XDG_CACHE_HOME", "cache"), ("HF_ENDPOINT", "http://127.0.0.1:1")]).finish().exited(0);
    assert_eq!(read_json(&lab, "run/config.json")["backbone"], format!("hf://lab/resnet@{commit}"));
    lab.ok("export run --step 0 --out first");
    let name = "layer4.1.conv2.weight";
    let first = tensor(lab.path("first/model.safetensors"), &format!("coarse.backbone.{name}"));
    assert!(first == tensor(format!("{}/model.safetensors", published()), name));
}

#[test]
#[ignore = "needs LOCKSTEP_MODELS"]
fn a_camera_that_is_new_to_diffusion_policy_gets_the_pretrained_backbone() {
    let lab = with_camera("");
    let flags = "--steps 1 --set model.channels=[8] --set model.horizon=2 --set model.trajectory=4 --set device=cpu";
    let flags = format!("{flags} --set model.sampler_steps=1 --set model.backbone_weights={}", published());
    lab.ok(&format!("train diffusion --data data --run blind {flags} --set model.cameras=0"));
    lab.ok(&format!("train diffusion --init blind --data data --run run {flags} --set model.image_size=[40,40]"));
    lab.ok("export run --step 0 --out first");
    let first = tensor(lab.path("first/model.safetensors"), "rgb_encoder.0.backbone.bn1.running_var");
    assert!(first == tensor(format!("{}/model.safetensors", published()), "bn1.running_var"));
}
