//! What import takes from a recording, told to the user, or asked of them where names do not settle it.

use super::columns::numeric;
use super::instructions::Wording;
use super::source::Source;
use crate::{ActionKind, Error, Result, Robot, View};

/// All open questions go into one message, so that the second attempt can succeed.
#[derive(Default)]
pub(super) struct Doubts {
    questions: Vec<String>,
    flags: Vec<String>,
}

impl Doubts {
    pub fn add(&mut self, question: String, flag: &str, likely: &[&str]) {
        let list = if likely.is_empty() { "NAME,...".into() } else { likely.join(",") };
        // The line gets pasted into a shell.
        let is_plain = list.chars().all(|c| c.is_ascii_alphanumeric() || "._-/,".contains(c));
        let list = if is_plain { list } else { format!("'{}'", list.replace('\'', r"'\''")) };
        self.questions.push(question);
        self.flags.push(format!("{flag} {list}"));
    }

    pub fn settle(self, url: &str) -> Result<()> {
        if self.questions.is_empty() {
            return Ok(());
        }
        let (questions, flags) = (self.questions.join("\n  "), self.flags.join(" "));
        Err(Error::Invalid(format!(
            "cannot tell which parts of {url} to use:\n  {questions}\nchoose with flags such as these:\n  {flags}"
        )))
    }
}

/// Lines of a label and what it stands for.
pub(super) fn describe(source: &Source, robot: &Robot, text: Option<&Wording>) -> Vec<String> {
    let (info, columns) = (&source.info, &source.columns);
    let learnt = match robot.actions {
        ActionKind::Absolute | ActionKind::Velocity => "learnt as recorded",
        ActionKind::Delta | ActionKind::Eef62 => "learnt as deltas",
    };
    let (version, episodes, kind) = (&info.codebase_version, source.entries.len(), robot.actions);
    let mut lines = vec![
        ("recording", format!("LeRobot {version}, {episodes} episodes at {} fps", info.fps)),
        ("state", format!("{} [{}]", columns.state.join(" + "), robot.state_names.len())),
        ("action", format!("{} [{}], {kind}, {learnt}", columns.action.join(" + "), robot.action_names.len())),
        (
            "touch",
            columns.touch.as_ref().map_or("none".into(), |(name, _)| format!("{name} [{}]", robot.touch_width())),
        ),
    ];
    for (view, label) in View::ALL.into_iter().zip(["head", "left wrist", "right wrist"]) {
        let camera = source.cameras.iter().find(|camera| camera.view == view);
        lines.push((label, camera.map_or("none".into(), |camera| camera.name.clone())));
    }
    lines.push(("latents", source.encoder().identity));
    lines.push(("instructions", text.map_or("none".into(), |text| text.encoder.encoding().identity)));
    let used: Vec<&str> = columns.all().chain(source.cameras.iter().map(|camera| camera.name.as_str())).collect();
    let pictures = info.features.iter().filter(|(_, feature)| !feature.is_numeric()).map(|(name, _)| name.as_str());
    let unused: Vec<&str> = numeric(info).into_iter().chain(pictures).filter(|name| !used.contains(name)).collect();
    lines.extend((!unused.is_empty()).then(|| ("not used", unused.join(", "))));
    lines.into_iter().map(|(label, text)| format!("{label:<12} {text}")).collect()
}
