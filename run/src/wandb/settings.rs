//! The official client's settings: its variables, and the files that `wandb login --host`, `wandb init` and
//! `wandb offline` write.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use reqwest::Url;

use crate::error::{Error, Result};

const HOSTED: &str = "https://api.wandb.ai";
/// The settings that decide where a run goes, and whether it does.
const DESTINATION: [&str; 3] = ["WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE"];

/// What the settings files hold, by their own lower-case names.
pub struct Settings(HashMap<String, String>);

impl Settings {
    /// A file that cannot be read is an error, since it may name a private server.
    pub fn read() -> Result<Settings> {
        let folder = variable("WANDB_CONFIG_DIR").map(expanded).unwrap_or_else(|| expanded("~/.config/wandb".into()));
        let workspaces = [Some(PathBuf::from(".")), variable("WANDB_DIR").map(expanded)];
        let of_workspace = |root: PathBuf| root.join(if root.join(".wandb").exists() { ".wandb" } else { "wandb" });
        let mut values = HashMap::new();
        for folder in std::iter::once(folder).chain(workspaces.into_iter().flatten().map(of_workspace)) {
            values.extend(read_file(&folder.join("settings"))?);
        }
        Ok(Settings(values))
    }

    /// The variable `WANDB_NAME`, or else the files' `name`.
    pub fn get(&self, name: &str) -> Option<String> {
        let key = name.trim_start_matches("WANDB_").to_lowercase();
        variable(name).or_else(|| self.0.get(&key).cloned())
    }
}

pub fn server(settings: &Settings) -> Result<Url> {
    let server = Url::parse(&settings.get("WANDB_BASE_URL").unwrap_or(HOSTED.into())).ok();
    let is_plain = |url: &Url| url.scheme().starts_with("http") && url.has_host() && !url.authority().contains('@');
    let wrong = format!("WANDB_BASE_URL, or base_url in W&B's settings, must be a plain address such as {HOSTED}");
    server.filter(is_plain).ok_or(Error::BadInput(wrong))
}

/// The variables that make a job on other machines, which may lack the user's files, upload where this one would.
pub fn job_variables() -> Result<Vec<(&'static str, String)>> {
    let settings = Settings::read()?;
    // An address with a password in it must not reach a job file.
    server(&settings)?;
    let given = DESTINATION.into_iter().filter_map(|name| Some((name, settings.get(name)?)));
    // `wandb init` saves even the public server, which must not override a private one in the pods' Secret.
    Ok(given.filter(|(_, value)| value.trim_end_matches('/') != HOSTED).collect())
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn expanded(path: String) -> PathBuf {
    path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path.into())
}

fn read_file(path: &Path) -> Result<Vec<(String, String)>> {
    let unreadable = |cause| Error::BadInput(format!("cannot read W&B's settings in {}: {cause}", path.display()));
    match std::fs::read_to_string(path) {
        Ok(text) => {
            parse(&text).map_err(|line| unreadable(format!("write line {line} as KEY = VALUE, under [default]")))
        }
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Vec::new()),
        Err(error) => Err(unreadable(error.to_string())),
    }
}

/// The section `default` of an INI file, as Python's `configparser` reads it. The error is a line's number.
fn parse(text: &str) -> std::result::Result<Vec<(String, String)>, usize> {
    let (mut inherited, mut own) = (Vec::new(), Vec::new());
    let mut section = None;
    for (index, line) in text.trim_start_matches('\u{feff}').lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            section = Some(name);
            continue;
        }
        let (section, (key, value)) = section.zip(line.split_once(['=', ':'])).ok_or(index + 1)?;
        let entry = (key.trim().to_lowercase(), value.trim().replace("%%", "%"));
        match section {
            // An empty value must not hide the private server of another file.
            _ if entry.1.is_empty() => {}
            "default" => own.push(entry),
            "DEFAULT" => inherited.push(entry),
            _ => {}
        }
    }
    Ok([inherited, own].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_python_reads_them() {
        let text =
            "\u{feff}[default]\r\n# mode = x\r\nBase_URL: https://a:1/%%\r\n[other]\nmode = x\n[DEFAULT]\nmode=offline";
        let expected = [("mode", "offline"), ("base_url", "https://a:1/%")];
        assert_eq!(parse(text), Ok(expected.map(|(key, value)| (key.into(), value.into())).into()));
        assert_eq!(parse("[default]\nbase_url ="), Ok(Vec::new()));
        assert_eq!(parse("base_url = https://a"), Err(1));
        assert_eq!(parse("[default]\n\nbase_url"), Err(3));
    }
}
