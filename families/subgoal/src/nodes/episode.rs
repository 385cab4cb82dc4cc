//! From a recorded or generated episode to its shard.

use std::sync::Arc;

use image::RgbImage;
use lockstep_dataset::episode::{Motion, Series};
use lockstep_dataset::manifest::{Shard, hash_of};
use lockstep_dataset::nodes::STRIDE;
use lockstep_dataset::tally::Tally;
use lockstep_dataset::writer::Writer;
use lockstep_dataset::{ActionKind, Camera, HORIZON, Robot, View};
use lockstep_store::{Result, invalid, require};

use super::features::{FeatureExtractor, NodeFeatures, PatchEncoder};
use super::labels::{Caption, KINDS, Subgoal, label};
use super::shard::NodeLayout;
use super::{COLUMNS, MAX_NODES, Node, SIDE, jpeg};

const NODES_AT_ONCE: usize = 6;

/// All of an episode but its images, with one row for each frame.
pub(crate) struct Trajectory {
    instruction: String,
    states: Series<f32>,
    actions: Series<f32>,
    demo_frames: usize,
    labels: Vec<(Subgoal, bool)>,
}

/// The front and the wrist camera's images.
pub(crate) type Images = [RgbImage; 2];

/// Is given an episode's frames, some nodes' at a time, and the first of those nodes' number. Returns their features.
pub(crate) type Extract<'a> = &'a mut dyn FnMut(usize, &[Images]) -> Vec<NodeFeatures>;

pub(crate) fn robot(name: &str, joints: [&str; COLUMNS]) -> Robot {
    let camera = |name: &str, view| Camera { name: name.into(), view: Some(view), size: Some([SIDE; 2]), stored: None };
    Robot {
        grippers: vec![COLUMNS - 1],
        cameras: vec![camera("front", View::Head), camera("wrist", View::LeftWrist)],
        ..Robot::new(name, joints.map(String::from).into(), joints.map(String::from).into(), ActionKind::Delta)
    }
}

pub(crate) fn check_length(frames: usize) -> Result<()> {
    let most = STRIDE * MAX_NODES;
    require!((1..=most).contains(&frames), "it has {frames} frames, and an episode may have 1 to {most}");
    Ok(())
}

impl Trajectory {
    pub fn new(
        instruction: String,
        [states, actions]: [Series<f32>; 2],
        captions: &[Caption],
        demo_frames: usize,
    ) -> Result<Trajectory> {
        check_length(captions.len())?;
        require!(!instruction.trim().is_empty(), "it has no instruction; add one");
        for (what, Series { width, values }) in [("state", &states), ("action", &actions)] {
            require!(*width == COLUMNS, "its {what} has {width} columns, not seven joints and the gripper");
            if let Some(at) = values.iter().position(|value| !value.is_finite()) {
                return Err(invalid!("its {what} is not finite at frame {}; correct it", at / COLUMNS));
            }
        }
        Ok(Trajectory { instruction, states, actions, demo_frames, labels: label(captions, demo_frames)? })
    }

    fn frames(&self) -> usize {
        self.labels.len()
    }

    pub fn hash(&self) -> String {
        hash_of(&(&self.instruction, &self.states.values, &self.actions.values, self.demo_frames, &self.labels))
    }

    /// Builds the nodes. `images` is asked for every frame, in order.
    pub fn nodes(
        &self,
        mut images: impl FnMut(usize) -> Result<Images>,
        extract: Extract,
        held_out: bool,
    ) -> Result<Vec<Node>> {
        let mut checked_images = |frame: usize| {
            let both = images(frame)?;
            for (width, height) in both.iter().map(RgbImage::dimensions) {
                let is_right = [width, height] == [SIDE as u32; 2];
                require!(is_right, "frame {frame} is {width} × {height}, but the labels are for {SIDE} × {SIDE}");
            }
            Ok(both)
        };
        let mut nodes = Vec::new();
        while nodes.len() < self.node_count() {
            let frames = nodes.len() * STRIDE..self.frames().min((nodes.len() + NODES_AT_ONCE) * STRIDE);
            let frames = frames.map(&mut checked_images).collect::<Result<Vec<_>>>()?;
            for (features, [_, wrist]) in extract(nodes.len(), &frames).into_iter().zip(frames.iter().step_by(STRIDE)) {
                nodes.push(self.node(nodes.len() * STRIDE, features, held_out.then_some(wrist))?);
            }
        }
        Ok(nodes)
    }

    /// `wrist` is the image to keep, if any.
    fn node(&self, frame: usize, features: NodeFeatures, wrist: Option<&RgbImage>) -> Result<Node> {
        let is_finite = features.front.iter().chain(&features.wrist).all(|value| value.is_finite());
        require!(is_finite, "the features of frame {frame} are not finite as float16; check the encoder");
        let mut starts = [0; KINDS.len()];
        for (subgoal, begins) in &self.labels[(frame + 1).saturating_sub(STRIDE)..=frame] {
            starts[subgoal.kind] += u8::from(*begins);
        }
        Ok(Node {
            frame,
            is_demo: frame < self.demo_frames,
            features,
            wrist_jpeg: wrist.map(jpeg).transpose()?.unwrap_or_default().into(),
            subgoal: self.labels[frame].0.clone(),
            starts,
            state: self.states.row(frame).into(),
            actions: self.actions.window(frame, 0, HORIZON),
        })
    }

    /// Writes the shard of its nodes. The tally is of the frames on which the robot acts.
    pub fn write(&self, writer: &Writer, id: u64, nodes: &[Node], held_out: bool) -> Result<(Shard, Tally)> {
        let mut shard = writer.put_shard(id, NodeLayout::new(&writer.encoder)?.encode(id, nodes))?;
        shard.task.clone_from(&self.instruction);
        shard.frames = self.frames();
        shard.held_out = held_out;
        shard.phrases = nodes.iter().map(|node| node.subgoal.phrase.clone()).collect();
        let acting = self.demo_frames.min(self.frames() - 1)..self.frames();
        let [state, action] = [&self.states, &self.actions].map(|series| series.select(acting.clone()));
        Ok((shard, Tally::of(&writer.robot, &Motion { state, action, touch: None })))
    }

    pub fn node_count(&self) -> usize {
        self.frames().div_ceil(STRIDE)
    }
}

/// An [`Extract`] function over an encoder and the built-in tracker.
pub(crate) fn extractor(encoder: Arc<dyn PatchEncoder>) -> impl FnMut(usize, &[Images]) -> Vec<NodeFeatures> {
    let mut extractor = FeatureExtractor::new(encoder);
    move |_, frames| extractor.nodes(frames)
}
