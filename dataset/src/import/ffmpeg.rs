//! Video through the `ffmpeg` program.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};

use image::RgbImage;

use crate::error::require;
use crate::{Error, Result};

/// The option that stops ffmpeg from repeating or dropping frames got its first name here in version 5.1.
const PACING_OPTIONS: [&str; 2] = ["-fps_mode", "-vsync"];
/// A playlist under a video's name could make ffmpeg read other files, or the network.
const INPUT: &str = "-nostdin -v error -xerror -threads 1 -filter_threads 1 \
                     -protocol_whitelist file -format_whitelist mov,matroska,avi -i";

#[derive(Default)]
pub(super) struct Ffmpeg {
    pacing_option: &'static str,
}

impl Ffmpeg {
    pub fn find() -> Result<Ffmpeg> {
        let mut cause = String::new();
        for pacing_option in PACING_OPTIONS {
            match Command::new("ffmpeg").args([pacing_option, "passthrough", "-version"]).output() {
                Ok(output) if output.status.success() => return Ok(Ffmpeg { pacing_option }),
                Ok(output) => cause = output.status.to_string(),
                Err(error) => cause = error.to_string(),
            }
        }
        Err(Error::Invalid(format!(
            "importing video needs the program ffmpeg, which does not run ({cause}); \
             install it on the PATH, or use --cameras none"
        )))
    }

    /// Counts frames without decoding them. Decoding may give fewer.
    pub fn count_frames(&self, key: &str, path: &Path) -> Result<usize> {
        let mut frames = 0;
        run(key, path, &["-c", "copy", "-f", "framecrc"], |output| {
            for line in output.lines() {
                frames += usize::from(!line.map_err(broken)?.starts_with('#'));
            }
            Ok(())
        })?;
        Ok(frames)
    }

    /// Hands `each` the number and the picture of every frame, in presentation order. Returns how many there were.
    pub fn decode(
        &self,
        key: &str,
        path: &Path,
        size: &str,
        mut each: impl FnMut(usize, &RgbImage) -> Result<()>,
    ) -> Result<usize> {
        let filter = format!("scale={size}:flags=area+accurate_rnd+full_chroma_int+bitexact");
        let mut options = vec![self.pacing_option, "passthrough", "-vf", &filter];
        options.extend(["-pix_fmt", "rgb24", "-threads", "1", "-c:v", "ppm", "-f", "image2pipe"]);
        let mut frames = 0;
        run(key, path, &options, |output| {
            while let Some(picture) = next_picture(output).map_err(broken)? {
                each(frames, &picture)?;
                frames += 1;
            }
            Ok(())
        })?;
        Ok(frames)
    }
}

fn run(key: &str, path: &Path, options: &[&str], read: impl FnOnce(&mut dyn BufRead) -> Result<()>) -> Result<()> {
    let mut input = OsString::from("file:");
    input.push(path);
    // A file, because a second pipe could fill while we read the first.
    let mut log = tempfile::tempfile().map_err(broken)?;
    let mut command = Command::new("ffmpeg");
    command.args(INPUT.split(' ')).arg(&input).args(["-map", "0:v:0"]).args(options).arg("-");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.try_clone().map_err(broken)?);
    let mut child = command.spawn().map_err(broken)?;
    // Closing the pipe ends ffmpeg if we stop reading early.
    let outcome = child.stdout.take().map_or(Ok(()), |output| read(&mut BufReader::new(output)));
    let status = child.wait().map_err(broken)?;
    outcome?;
    // ffmpeg exits with 255 when it is interrupted, which says nothing about the video.
    if matches!(status.code(), None | Some(255)) {
        return Err(Error::System(format!("ffmpeg was stopped while it read {key} ({status})")));
    }
    let mut text = Vec::new();
    log.rewind().and_then(|()| log.take(4096).read_to_end(&mut text)).map_err(broken)?;
    let text = String::from_utf8_lossy(&text).replace(&format!("{}: ", input.display()), "");
    require!(status.success(), "ffmpeg cannot decode {key} ({}); restore it, or encode it again", first_cause(&text));
    Ok(())
}

/// Without the `[decoder @ address]` in front: the reason goes into the manifest, which must not vary between runs.
fn first_cause(log: &str) -> &str {
    let line = log.lines().next().unwrap_or("it gives no reason");
    line.rsplit_once("] ").map_or(line, |(_, cause)| cause).trim()
}

/// Reads a PPM: three lines of text, the second of which is the size, and then the pixels.
fn next_picture(output: &mut dyn BufRead) -> io::Result<Option<RgbImage>> {
    let header = output.lines().take(3).collect::<io::Result<Vec<_>>>()?;
    let [_, size, _] = &header[..] else { return Ok(None) };
    let size = size.split_once(' ').and_then(|(width, height)| Some((width.parse().ok()?, height.parse().ok()?)));
    let (width, height) = size.ok_or_else(|| io::Error::other("its output is not PPM"))?;
    let mut picture = RgbImage::new(width, height);
    match output.read_exact(&mut picture) {
        // The exit status will say why.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        outcome => outcome.map(|()| Some(picture)),
    }
}

fn broken(error: io::Error) -> Error {
    Error::System(format!("cannot run ffmpeg: {error}"))
}
