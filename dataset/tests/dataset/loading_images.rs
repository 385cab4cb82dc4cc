//! Images on their way from shards to samples.

use std::fs;

use image::RgbImage;
use lockstep_dataset::{
    Augmentation, Dataset, ImageInput, ImportOptions, Loader, LoaderConfig, Matching, Member, Mixture, Sample,
    Sampling, Units,
};

use crate::blocks::jpegs;
use crate::images::{CAMERAS, reading};
use crate::recording::{Recording, camera_image};
use crate::video::assert_shows;
use crate::{Made, assert_close, assert_refused, batches, holding_out, one_rank_of, text};

const STRONG: Augmentation = Augmentation { crop: 0.5, brightness: 0.4, contrast: 0.4, saturation: 0.4 };

fn separate(cameras: usize, size: [usize; 2]) -> ImageInput {
    ImageInput { cameras, size, is_tiled: false }
}

fn made(cameras: &[&str], lengths: &[usize], held_out: usize) -> Made {
    Recording::new(20.0, lengths).with_images(cameras, [16, 32]).import(&holding_out(held_out)).unwrap()
}

fn pixel(bytes: &[u8]) -> [f32; 3] {
    [0, 1, 2].map(|colour| bytes[colour].into())
}

#[test]
fn every_block_and_observation_has_its_own_frame_across_the_cuts_of_a_chain() {
    // Long enough for two groups in a chain.
    const FRAMES: usize = 850;
    let made = made(&["top"], &[FRAMES], 0);
    let input = separate(2, [2, 4]);
    let sampling = Sampling { blocks: 4, history: 2, horizon: 20, ..reading(input) };
    assert!(made.dataset.summary().row_groups > 16);
    for sample in batches(&made.dataset, one_rank_of(5, sampling), FRAMES / 5).unwrap().concat() {
        assert_eq!(sample.images.len(), 4 * 2 * input.length());
        for (moment, images) in sample.images.chunks(input.length()).enumerate() {
            let anchor = sample.frame as usize + moment / 2 * 32;
            match anchor < FRAMES {
                true => assert_shows(pixel(images), 0, (anchor + moment % 2).saturating_sub(1)),
                false => assert_eq!(images[..24], [0; 24]),
            }
            assert_eq!(images[24..], [0; 24]);
        }
    }
}

#[test]
fn a_model_fetches_only_what_it_reads() {
    let made = made(&CAMERAS, &[400], 0);
    let stored = jpegs(&made);
    let of_cameras = |count: usize| stored.values().flat_map(|row| &row[..count]).map(Vec::len).sum::<usize>() as u64;
    // Of one epoch, and of up to 82 steps of the next, which may take all groups again.
    let fetched = |sampling: Sampling| {
        let mut loader = Loader::start(&made.dataset, one_rank_of(1, sampling)).unwrap();
        (0..400).for_each(|_| drop(loader.next_batch().unwrap()));
        loader.bytes_read()
    };
    let besides_images = made.dataset.summary().bytes - of_cameras(4);
    assert!(besides_images < of_cameras(2) && fetched(Sampling::default()) <= 2 * besides_images);
    for (input, cameras) in [(separate(1, [4, 4]), 1), (ImageInput::TILE, 3)] {
        // Four samples share a block, whose images are fetched once.
        let bytes = fetched(Sampling { blocks: 4, ..reading(input) });
        assert!((of_cameras(cameras)..2 * (of_cameras(cameras) + besides_images)).contains(&bytes), "{bytes}");
    }

    // With every latent and the last camera spoilt, a model that reads neither goes on.
    let path = &made.files("shards")[0];
    let mut file = fs::read(path).unwrap();
    let metadata =
        parquet::file::metadata::ParquetMetaDataReader::new().parse_and_finish(&fs::File::open(path).unwrap());
    for group in metadata.unwrap().row_groups() {
        let [latents, images] = [2, 7].map(|column| group.column(column).byte_range());
        file[latents.0 as usize + 20] ^= 1;
        file[(images.0 + images.1) as usize - 9] ^= 1;
    }
    fs::write(path, file).unwrap();
    fetched(reading(ImageInput::TILE));
    assert_refused(batches(&made.dataset, one_rank_of(1, Sampling::default()), 1), &["row group", "wrong checksum"]);
    assert_refused(batches(&made.dataset, one_rank_of(1, reading(separate(4, [4, 4]))), 400), &["images.side"]);
}

#[test]
fn a_damaged_image_is_named_by_every_reader() {
    let made = made(&["top", "wrist"], &[20, 20], 1);
    for (episode, path) in made.files("shards").iter().enumerate() {
        let jpeg = jpegs(&made).remove(&(episode as u64, 17)).unwrap().remove(1);
        let mut file = fs::read(path).unwrap();
        let start = file.windows(jpeg.len()).position(|bytes| bytes == jpeg).unwrap();
        file[start + jpeg.len() - 9] ^= 1;
        fs::write(path, file).unwrap();
    }
    let [first, second] = [0, 1].map(|id| format!("episode {id}, camera observation.images.wrist, frame 17"));
    let sampling = reading(separate(2, [4, 4]));
    assert_refused(batches(&made.dataset, one_rank_of(1, sampling), 20), &[text(&made.files("shards")[0]), &first]);
    assert_refused(made.dataset.held_out_episode(1, sampling).map(drop), &[&second]);
    assert_refused(made.dataset.verify(None, &|_, _| {}), &[&first, &second]);
    batches(&made.dataset, one_rank_of(1, Sampling::default()), 20).unwrap();
}

#[test]
fn augmentation_depends_on_seed_step_and_slot_alone() {
    // The only sample sees the same frame twice.
    let made = made(&["top", "left_wrist"], &[1], 0);
    let sampling = Sampling { history: 2, ..reading(ImageInput::TILE) };
    let config = LoaderConfig { augmentation: STRONG, ..one_rank_of(3, sampling) };
    let images = |config, steps| {
        Vec::from_iter(batches(&made.dataset, config, steps).unwrap().concat().into_iter().map(|sample| sample.images))
    };
    let all = images(config.clone(), 2);
    assert!(images(LoaderConfig { slots: 1..3, first_step: 1, ..config.clone() }, 1) == all[4..]);
    let mut distinct =
        [all.clone(), images(LoaderConfig { seed: 8, ..config }, 1), images(one_rank_of(3, sampling), 1)].concat();
    distinct.sort();
    distinct.dedup();
    assert_eq!(distinct.len(), 6 + 3 + 1);

    // Both cameras have the same red.
    let reds = |tile: &Vec<u8>| [0, 80].map(|top| Vec::from_iter(tile[top * 960..][..480].iter().step_by(3).copied()));
    for tiles in &all {
        let (earlier, now) = tiles.split_at(tiles.len() / 2);
        assert!(earlier == now && now.chunks(960).all(|line| line[480..] == [0; 480]));
        let [head, wrist] = reds(tiles);
        assert!(head.iter().zip(wrist).any(|(a, b)| a.abs_diff(b) > 2));
    }
}

fn adapted(earlier: &[Units], all: &[&Made]) -> Mixture {
    let members = Vec::from_iter(all.iter().map(|made| Member { dataset: made.dataset.clone(), is_settled: false }));
    let matching = Matching { earlier, source: "the policy", width: 64, by_name: true };
    Mixture::new(matching.adapt(&members).unwrap().0, None).unwrap()
}

fn names(dataset: &Dataset) -> String {
    let names = dataset.units().camera_names().into_iter().map(|name| name.unwrap_or("-".into()));
    Vec::from_iter(names).join(" ").replace("observation.images.", "")
}

#[test]
fn cameras_are_matched_by_name_in_a_mixture_and_with_earlier_weights() {
    let (four, two) = (made(&CAMERAS, &[2], 0), made(&["rear", "side"], &[2], 0));
    let blind = Recording::new(20.0, &[2]).import(&holding_out(0)).unwrap();
    assert_eq!(blind.mixture().image_input(), None);
    assert_refused(blind.mixture().check_has_cameras(), &["has no cameras", "lockstep data import"]);

    let mixture = adapted(&[], &[&blind, &four, &two]);
    assert_eq!(mixture.image_input(), Some(separate(5, [16, 32])));
    assert_eq!(names(&mixture.datasets()[2]), "- - - side rear");
    let shown = [[None; 5], [Some(0), Some(1), Some(2), Some(3), None], [None, None, None, Some(1), Some(0)]];
    let samples = batches(&mixture, one_rank_of(6, reading(separate(5, [2, 4]))), 1).unwrap().concat();
    for Sample { dataset, frame, images, .. } in samples {
        for (image, camera) in images.chunks(24).zip(shown[dataset]) {
            match camera {
                Some(camera) => assert_shows(pixel(image), camera, frame as usize),
                None => assert_eq!(image, [0; 24]),
            }
        }
    }
    // A new camera takes the place of one that is gone, so that the model keeps its shape.
    assert_eq!(names(&adapted(&[four.dataset.units()], &[&two]).datasets()[0]), "rear - - side");
}

#[test]
fn a_robots_frames_become_the_images_of_a_sample() {
    let recording = Recording::new(20.0, &[3, 3]).with_images(&CAMERAS, [48, 96]);
    let made = recording.import(&ImportOptions { image_size: Some(20), ..holding_out(1) }).unwrap();
    let units = made.dataset.units();
    let levels = |images: &[u8]| Vec::from_iter(images.iter().map(|&level| f32::from(level)));
    for (input, read) in [(ImageInput::TILE, 3), (separate(4, [30, 31]), 4), (separate(2, [5, 7]), 2)] {
        let sample = made.dataset.held_out_episode(1, reading(input)).unwrap().sample(2);
        let frames = Vec::from_iter((0..read).map(|camera| camera_image(camera, 2, [48, 96])));
        assert_eq!(units.cameras_read(input).len(), read);
        assert_close(&levels(&units.images(input, &Vec::from_iter(&frames))), &levels(&sample.images), 16.0);
    }

    let fitting = camera_image(0, 0, [5, 7]);
    assert_eq!(units.images(separate(1, [5, 7]), &[&fitting]), *fitting.as_raw());
    // Stripes that are finer than the stored 10 × 20 were grey in training, even to a model that reads more.
    let input = separate(1, [20, 40]);
    let striped = RgbImage::from_fn(40, 20, |x, _| [200 * (x % 2) as u8; 3].into());
    assert!(units.images(input, &[&striped]).iter().all(|&level| level == 100));
    let (frame, mut padded) = (camera_image(0, 0, [48, 96]), RgbImage::new(96, 96));
    image::imageops::replace(&mut padded, &frame, 0, 24);
    assert_eq!(units.images(input, &[&padded]), units.images(input, &[&frame]));
}
