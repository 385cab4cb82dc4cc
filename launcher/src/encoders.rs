//! The frozen encoders that the user names: on a GPU if this build sees one, else on the CPUs.

use std::path::Path;
use std::sync::Arc;

use lockstep_dataset::{Instructions, Latents};
use lockstep_encoders::{Resolution, open_frame_encoder, open_text_encoder};
use lockstep_run::{Error, Result};
use lockstep_subgoal::encoders::{Folders, open_dino, open_t5};
use lockstep_subgoal::nodes::{Pixels, Words};
use lockstep_subgoal::robomme::Features;
use lockstep_trainer::hardware::Hardware;

/// Opens what `--encoder` names.
pub fn frame_encoder(choice: &str) -> Result<Latents> {
    match choice.split_once(':').map_or((choice, None), |(kind, rest)| (kind, Some(rest))) {
        ("pixels", None) => Ok(Latents::Pixels),
        ("precomputed", name) => Ok(Latents::Precomputed(name.map(String::from))),
        ("wan2.2", Some(path)) if !path.is_empty() => {
            Ok(Latents::Encoded(open_frame_encoder(&expand_home(path), Hardware::first_gpu()?)?))
        }
        _ => Err(Error::BadInput(format!("--encoder {choice} is not known; use pixels, wan2.2:PATH or precomputed"))),
    }
}

/// Opens what `--text-encoder` names.
pub fn text_encoder(choice: &str) -> Result<Instructions> {
    match (choice, choice.split_once(':')) {
        ("none", _) => Ok(Instructions::None),
        ("precomputed", _) => Ok(Instructions::Precomputed),
        (_, Some(("umt5" | "t5", path))) if !path.is_empty() => {
            Ok(Instructions::Encoded(open_text_encoder(&expand_home(path), Hardware::first_gpu()?)?))
        }
        _ => Err(Error::BadInput(format!("--text-encoder {choice} is not known; use umt5:PATH, precomputed or none"))),
    }
}

/// Opens what `--encoder` and `--text-encoder` name, for a dataset of nodes.
pub fn node_features(vision: Option<&str>, text: Option<&str>) -> lockstep_store::Result<Features> {
    let invalid = |error: Error| lockstep_store::Error::Invalid(error.to_string());
    if let Some(url) = vision.and_then(|choice| choice.strip_prefix("precomputed:")) {
        lockstep_store::require!(text.is_none(), "precomputed features bring their own text; leave out --text-encoder");
        return Ok(Features::Precomputed(expand_home(url).to_string_lossy().into()));
    }
    let folders = encoder_folders(vision, text).map_err(invalid)?;
    let patches = match vision {
        Some("pixels") => Arc::new(Pixels),
        _ => open_dino(folders.vision.as_deref(), resolution(vision), folders.gpu)?,
    };
    let text =
        if text == Some("words") { Arc::new(Words::default()) } else { open_t5(folders.text.as_deref(), folders.gpu)? };
    Ok(Features::Encoded(patches, text))
}

/// The folders in those flags, for a trained planner or controller, which knows the kinds of its encoders.
pub fn encoder_folders(vision: Option<&str>, text: Option<&str>) -> Result<Folders> {
    let folder = |flag: &str, choice: Option<&str>, [kind, weightless]: [&str; 2], known: &str| {
        let Some(choice) = choice.filter(|&choice| choice != kind && choice != weightless) else { return Ok(None) };
        let unknown = format!("{flag} {choice} is not for nodes; use {known} or {weightless}");
        let path = choice.split_once(':').filter(|&(given, path)| given == kind && !path.is_empty());
        path.map(|(_, path)| Some(expand_home(path))).ok_or(Error::BadInput(unknown))
    };
    let known = "dinov2[:PATH], dinov2_126[:PATH], precomputed:FOLDER";
    let vision = folder("--encoder", vision, [resolution(vision).name(), "pixels"], known)?;
    let text = folder("--text-encoder", text, ["t5", "words"], "t5[:PATH]")?;
    Ok(Folders { vision, text, gpu: Hardware::first_gpu()? })
}

/// The resolution that `--encoder` names, or else the default.
fn resolution(choice: Option<&str>) -> Resolution {
    choice.and_then(|choice| Resolution::named(choice.split(':').next()?)).unwrap_or(Resolution::Full)
}

/// A shell leaves `~` alone after a colon.
fn expand_home(path: &str) -> std::path::PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or(Path::new(path).into(), |(rest, home)| home.join(rest))
}
