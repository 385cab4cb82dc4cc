//! The frozen encoders of a dataset of nodes. By default their weights come from the Hugging Face Hub, once.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::f16;
use image::RgbImage;
use lockstep_dataset::{Encoder, TextEncoder, TextEncoding, Units};
use lockstep_encoders::{Dino, Resolution, open_text_encoder};
use lockstep_nn::device::device;
use lockstep_store::{Error, Result, fetch_model, require};

use crate::nodes::{PatchEncoder, Pixels, Words, describe};

const MAX_TEXT_BYTES: usize = 4096;
/// Texts that training did not have stay encoded, up to this many.
const REMEMBERED: usize = 256;

/// Where the encoders' weights are, if not in the usual place.
#[derive(Clone, Default)]
pub struct Folders {
    /// The folder of the vision encoder.
    pub vision: Option<PathBuf>,
    /// The folder of the text encoder.
    pub text: Option<PathBuf>,
    /// The index of the GPU on which they run, or `None` for the CPUs.
    pub gpu: Option<usize>,
}

/// The tokens of any text, as a dataset would store them.
pub(crate) struct InstructionTokens {
    encoding: TextEncoding,
    folders: Folders,
    known: BTreeMap<String, Vec<f32>>,
    encoder: OnceCell<Result<Arc<dyn TextEncoder>>>,
    encoded: RefCell<BTreeMap<String, Vec<f32>>>,
}

/// The encoders that a trained model reads images and texts with.
pub(crate) struct Encoders {
    pub vision: Arc<dyn PatchEncoder>,
    pub instructions: InstructionTokens,
}

struct Patches(Dino);

/// Loads DINOv2. Without a folder it is `facebook/dinov2-small`.
pub fn open_dino(folder: Option<&Path>, resolution: Resolution, gpu: Option<usize>) -> Result<Arc<dyn PatchEncoder>> {
    let flag = format!("--encoder {}:PATH", resolution.name());
    let usual = || fetch_model("facebook/dinov2-small", &["model.safetensors"], &flag);
    let folder = folder.map_or_else(usual, |folder| Ok(folder.into()))?;
    let dino = Dino::load(&folder, resolution, &device(gpu).map_err(Error::Invalid)?);
    Ok(Arc::new(Patches(dino.map_err(|error| Error::Invalid(error.to_string()))?)))
}

/// Loads a T5 encoder. Without a folder it is `google-t5/t5-small`.
pub fn open_t5(folder: Option<&Path>, gpu: Option<usize>) -> Result<Arc<dyn TextEncoder>> {
    let usual = || {
        fetch_model(
            "google-t5/t5-small",
            &["config.json", "tokenizer.json", "model.safetensors"],
            "--text-encoder t5:PATH",
        )
    };
    open_text_encoder(&folder.map_or_else(usual, |folder| Ok(folder.into()))?, gpu)
}

impl PatchEncoder for Patches {
    fn identity(&self) -> String {
        self.0.identity().into()
    }

    fn width(&self) -> usize {
        self.0.width()
    }

    fn encode(&self, images: &[&RgbImage]) -> Vec<f32> {
        self.0.encode(&Vec::from_iter(images.iter().map(|image| &image.as_raw()[..])))
    }
}

impl Folders {
    /// The vision encoder that made a dataset's features.
    fn vision_like(&self, wanted: &Encoder) -> Result<Arc<dyn PatchEncoder>> {
        let identity = &wanted.identity;
        let unknown = format!("lockstep cannot compute the features {identity}; train on built-in ones");
        let encoder: Arc<dyn PatchEncoder> = match Resolution::named(&wanted.name) {
            Some(resolution) => open_dino(self.vision.as_deref(), resolution, self.gpu)?,
            None if wanted.name == "pixels" => Arc::new(Pixels),
            None => return Err(Error::Invalid(unknown)),
        };
        let found = describe(&*encoder).identity;
        require!(found == *identity, "the features in training were {identity}, not {found}; give those as --encoder");
        Ok(encoder)
    }
}

impl Encoders {
    /// Opens those that made the training data. `known` has the tokens of its texts.
    pub fn like(units: &Units, known: BTreeMap<String, Vec<f32>>, folders: &Folders) -> Result<Encoders> {
        let vision = folders.vision_like(&units.encoder)?;
        let instructions = InstructionTokens::new(units.text_encoder.as_ref(), known, folders)?;
        instructions.encoder()?;
        Ok(Encoders { vision, instructions })
    }
}

impl InstructionTokens {
    pub fn new(encoding: Option<&TextEncoding>, known: BTreeMap<String, Vec<f32>>, folders: &Folders) -> Result<Self> {
        let encoding = encoding.cloned().ok_or_else(|| Error::Invalid("the model has no text encoder".into()))?;
        Ok(InstructionTokens {
            encoding,
            folders: folders.clone(),
            known,
            encoder: OnceCell::new(),
            encoded: RefCell::default(),
        })
    }

    /// The text encoder, which is opened when first needed.
    pub fn encoder(&self) -> Result<Arc<dyn TextEncoder>> {
        let TextEncoding { identity, width } = &self.encoding;
        let open = || {
            let encoder: Arc<dyn TextEncoder> = match identity.split('-').next() {
                Some("words") => Arc::new(Words { width: *width }),
                Some("t5" | "umt5") => open_t5(self.folders.text.as_deref(), self.folders.gpu)?,
                _ => return Err(Error::Invalid(format!("lockstep cannot compute the tokens {identity}"))),
            };
            let found = encoder.encoding().identity;
            require!(
                found == *identity,
                "the texts in training were by {identity}, not {found}; give that as --text-encoder"
            );
            Ok(encoder)
        };
        self.encoder.get_or_init(open).clone()
    }

    pub fn tokens(&self, text: &str) -> Result<Vec<f32>> {
        let mut encoded = self.encoded.borrow_mut();
        if let Some(tokens) = self.known.get(text).or(encoded.get(text)) {
            return Ok(tokens.clone());
        }
        require!(text.len() <= MAX_TEXT_BYTES, "the instruction has over {MAX_TEXT_BYTES} bytes; shorten it");
        let tokens = self.encoder()?.encode(&[text.into()])?.concat();
        if encoded.len() >= REMEMBERED {
            encoded.clear();
        }
        let tokens = tokens.into_iter().map(|x| f16::from_f32(x).to_f32()).collect();
        Ok(encoded.entry(text.into()).or_insert(tokens).clone())
    }
}
