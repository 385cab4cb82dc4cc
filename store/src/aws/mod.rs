//! A client for S3, set up as the AWS CLI is: by variables first, and then by the profile in `~/.aws`.

mod chain;

pub(crate) use chain::Chain;

use std::collections::HashMap;
use std::sync::Once;

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::property::PropertiesKey;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{ClientConfigKey, ObjectStore};
use url::Url;

use crate::error::Result;
use crate::retry::{client_options, quick_retries, root_cause};
use crate::settings::{is_true, origin, settings};
use crate::{Bucket, Renewal, Variables, invalid, require};

/// CoreWeave's endpoints, which refuse a bucket's name in the path.
const ONLY_VIRTUAL_HOSTS: [&str; 2] = ["cwobject.com", "cwlota.com"];
const DEFAULT_REGION: &str = "us-east-1";

pub(crate) fn connect(url: String, name: &str, variables: &Variables) -> Result<(Box<dyn ObjectStore>, Bucket)> {
    let builder = AmazonS3Builder::new().with_client_options(client_options()).with_retry(quick_retries());
    let mut builder = settings(variables, "AWS_").fold(builder, |b, (key, value)| b.with_config(key, value));
    let given = |key| builder.get_config_value(&key);
    let has_keys = given(Key::AccessKeyId).or(given(Key::SecretAccessKey)).is_some();
    let profiles = match read_profiles(variables) {
        // Keys in variables need no profile, and the CLI reads some files that the SDK does not.
        Err(error) if has_keys => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("{error}; only the variables are used"));
            read_profiles(&Variables::new())?
        }
        profiles => profiles?,
    };

    let region = given(Key::Region).or(profiles.get("region").map(String::from)).unwrap_or(DEFAULT_REGION.into());
    let endpoint = given(Key::S3Endpoint).or(given(Key::Endpoint)).or(profile_endpoint(&profiles));
    let is_virtual = match variables.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST").filter(|text| !text.is_empty()) {
        Some(text) => is_true(text),
        None => wants_virtual_hosts(&profiles, endpoint.as_deref()),
    };
    let mut shown = origin(endpoint.clone(), given(Key::Client(ClientConfigKey::AllowHttp)), "AWS_ENDPOINT")?;
    let (renewal, credentials) = if has_keys {
        (
            Renewal::Never { expires: given(Key::Token).is_some() },
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
        )
    } else if given(Key::ImdsV1Fallback).is_some_and(|text| is_true(&text)) {
        // The SDK has only IMDSv2.
        (Renewal::ByLibrary, "the instance's role, and AWS_REGION")
    } else {
        (
            Renewal::Chain(Chain::shared(&region, given(Key::MetadataEndpoint))),
            "the AWS profile or role, and its region",
        )
    };
    if let Renewal::Chain(chain) = &renewal {
        // The SDK would go on to the machine's role.
        let profile = profiles.selected_profile();
        require!(
            profile == "default" || profiles.get_profile(profile).is_some(),
            "AWS_PROFILE is {profile}, but ~/.aws has no such profile; see `aws configure list-profiles`"
        );
        builder = builder.with_credentials(chain.clone());
    }

    builder = builder.with_region(region).with_virtual_hosted_style_request(is_virtual);
    if let Some(endpoint) = endpoint {
        let hosted = is_virtual.then(|| with_bucket_in_host(&endpoint, name)).flatten();
        shown = hosted.as_ref().map(|url| url.origin().ascii_serialization()).or(shown);
        builder = builder.with_virtual_hosted_style_request(hosted.is_some());
        let endpoint = hosted.map_or(endpoint, |url| url.as_str().trim_end_matches('/').into());
        builder = builder.with_config(Key::S3Endpoint, endpoint);
    }
    let store = builder.with_bucket_name(name).build();
    let store = store.map_err(|error| invalid!("cannot set up {url}: {}", root_cause(&error)))?;
    Ok((Box::new(store), Bucket { url, endpoint: shown, credentials, renewal, hub: None }))
}

/// The parser's messages give a file and a line, and quote nothing.
fn read_profiles(variables: &Variables) -> Result<ProfileSet> {
    let set = variables.iter().filter(|(_, value)| !value.is_empty());
    let variables = set.map(|(name, value)| (name.clone(), value.clone())).collect::<HashMap<_, _>>().into();
    let (file_system, files) = (Default::default(), Default::default());
    let profiles = futures::executor::block_on(aws_config::profile::load(&file_system, &variables, &files, None));
    profiles.map_err(|error| invalid!("cannot read the AWS profiles: {}", root_cause(&error).replace("\n ", "")))
}

/// The endpoint for S3 in the profile's `services` section, or else the one for all services.
fn profile_endpoint(profiles: &ProfileSet) -> Option<String> {
    let for_s3 = profiles.get("services").and_then(|section| {
        let key = PropertiesKey::builder().section_key("services");
        let key = key.section_name(section).property_name("s3").sub_property_name("endpoint_url");
        profiles.other_sections().get(&key.build().ok()?).cloned()
    });
    for_s3.or(profiles.get("endpoint_url").map(String::from))
}

fn wants_virtual_hosts(profiles: &ProfileSet, endpoint: Option<&str>) -> bool {
    let mut nested = profiles.get("s3").unwrap_or_default().lines().filter_map(|line| line.split_once('='));
    let host = endpoint.and_then(|endpoint| Some(format!(".{}", Url::parse(endpoint).ok()?.domain()?)));
    nested.any(|(key, value)| (key.trim(), value.trim()) == ("addressing_style", "virtual"))
        || host.is_some_and(|host| ONLY_VIRTUAL_HOSTS.iter().any(|known| host.ends_with(&format!(".{known}"))))
}

/// `object_store` expects the bucket in a custom endpoint already. `None` for an IP address, which cannot take it.
fn with_bucket_in_host(endpoint: &str, bucket: &str) -> Option<Url> {
    let mut url = Url::parse(endpoint).ok()?;
    let host = url.domain()?.to_owned();
    if !host.starts_with(&format!("{bucket}.")) {
        url.set_host(Some(&format!("{bucket}.{host}"))).ok()?;
    }
    Some(url)
}

#[cfg(test)]
mod tests {
    use crate::Store;

    #[test]
    fn keys_in_variables_need_no_readable_profile() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "[default]\nregion: eu-north-1\n").unwrap();
        let open = |key| {
            let variables = [
                ("AWS_CONFIG_FILE", file.path().to_str().unwrap()),
                ("AWS_ENDPOINT", "https://127.0.0.1:1"),
                ("AWS_ACCESS_KEY_ID", key),
                ("AWS_SECRET_ACCESS_KEY", key),
            ];
            Store::with_variables("s3://bucket", variables.map(|(name, value)| (name.into(), value.into())))
        };
        open("dummy").unwrap();
        assert!(open("").unwrap_err().to_string().contains("on line 2"));
    }
}
