//! From a URL and environment variables to a client.

use std::path::{Component, PathBuf};
use std::time::Duration;

use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore};

use crate::error::Result;
use crate::retry::{client_options, quick_retries, root_cause};
use crate::settings::{origin, settings};
use crate::{Bucket, Connection, Parts, Place, Renewal, Variables, aws, hub, invalid, require};

const PATIENCE_VARIABLE: &str = "LOCKSTEP_STORE_PATIENCE";
const DEFAULT_PATIENCE_SECONDS: u64 = 600;
/// What the Azure CLI and App Service call settings for which the library has other names.
const AZURE_OWN: [(&str, AzureConfigKey); 3] = [
    ("AZURE_STORAGE_ACCOUNT", AzureConfigKey::AccountName),
    ("AZURE_STORAGE_KEY", AzureConfigKey::AccessKey),
    ("IDENTITY_ENDPOINT", AzureConfigKey::MsiEndpoint),
];

/// `or_hub` admits `hf://`, which can only be read.
pub(super) fn connect(url: &str, variables: &Variables, or_hub: bool) -> Result<Connection> {
    require!(!url.is_empty(), "the location is empty; give a path, or an s3://, gs:// or az:// URL");
    if let Some((scheme @ ("s3" | "gs" | "az" | "hf"), rest)) = url.split_once(':') {
        require!(rest.starts_with("//"), "a bucket's URL begins with {scheme}://, with two slashes");
    }
    let (objects, prefix, place) = match url.split_once("://") {
        None => folder(url.as_ref())?,
        Some(("file", path)) if path.starts_with('/') => folder(path.as_ref())?,
        Some(("hf", rest)) => {
            require!(or_hub, "hf:// can only be read, as a recording or a policy; give a path or a bucket here");
            hub::connect(rest, variables)?
        }
        Some((scheme, rest)) => bucket(scheme, rest, variables)?,
    };
    let seconds = variables.get(PATIENCE_VARIABLE).map_or(Ok(DEFAULT_PATIENCE_SECONDS), |text| text.parse());
    let seconds = seconds.map_err(|_| invalid!("{PATIENCE_VARIABLE} must be whole seconds"))?;
    // Whoever asks for patience vouches for the endpoint.
    let answered = variables.contains_key(PATIENCE_VARIABLE).into();
    Ok(Connection {
        objects,
        prefix,
        place,
        patience: Duration::from_secs(seconds),
        answered,
        accepted: false.into(),
        is_away: false.into(),
        has_conditional_writes: Default::default(),
    })
}

fn folder(path: &std::path::Path) -> Result<Parts> {
    let unusable = |cause: String| invalid!("cannot use the folder {}: {cause}", path.display());
    let mut root = PathBuf::new();
    for component in std::path::absolute(path).map_err(|error| unusable(error.to_string()))?.components() {
        if component == Component::ParentDir {
            // The parent of a symbolic link is the parent of its target.
            root = root.canonicalize().unwrap_or(root);
            root.pop();
        } else {
            root.push(component);
        }
    }
    if root.is_file() {
        return Err(unusable("it is a file".into()));
    }
    let prefix = Path::from_absolute_path(&root).map_err(|error| unusable(error.to_string()))?;
    Ok((Box::new(LocalFileSystem::new().with_fsync(true)), prefix, Place::Folder(root)))
}

fn bucket(scheme: &str, rest: &str, variables: &Variables) -> Result<Parts> {
    let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    // Until these checks pass, the URL may hold a secret and must not be quoted.
    require!(
        matches!(scheme, "s3" | "gs" | "az"),
        "{scheme}:// is not a known kind of store; give a path, or an s3://, gs:// or az:// URL"
    );
    let plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    require!(
        !name.is_empty() && name.chars().all(plain) && !prefix.contains('?'),
        "write the URL as {scheme}://BUCKET/PREFIX; credentials and the endpoint go in environment variables"
    );
    let url = format!("{scheme}://{}", rest.trim_end_matches('/'));
    let prefix = Path::parse(prefix).map_err(|_| invalid!("{url} has an empty, `.` or `..` part"))?;
    let (objects, bucket) = match scheme {
        "s3" => aws::connect(url, name, variables)?,
        "gs" => google(url, name, variables)?,
        _ => azure(url, name, variables)?,
    };
    Ok((objects, prefix, Place::Bucket(bucket.into())))
}

fn google(url: String, name: &str, variables: &Variables) -> Result<(Box<dyn ObjectStore>, Bucket)> {
    let builder = GoogleCloudStorageBuilder::new().with_client_options(client_options()).with_retry(quick_retries());
    let builder = settings(variables, "GOOGLE_").fold(builder, |b, (key, value)| b.with_config(key, value));
    let allow_http = builder.get_config_value(&GoogleConfigKey::Client(ClientConfigKey::AllowHttp));
    let endpoint = origin(builder.get_config_value(&GoogleConfigKey::BaseUrl), allow_http, "GOOGLE_BASE_URL")?;
    let store = builder.with_bucket_name(name).build();
    let store = store.map_err(|error| invalid!("cannot set up {url}: {}", root_cause(&error)))?;
    let credentials =
        "GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login` or the machine's account";
    Ok((Box::new(store), Bucket { url, endpoint, credentials, renewal: Renewal::ByLibrary, hub: None }))
}

fn azure(url: String, name: &str, variables: &Variables) -> Result<(Box<dyn ObjectStore>, Bucket)> {
    let builder = MicrosoftAzureBuilder::new().with_client_options(client_options()).with_retry(quick_retries());
    let of_azure = AZURE_OWN.iter().filter_map(|(name, key)| Some((*key, variables.get(*name)?.as_str())));
    let all = of_azure.filter(|(_, value)| !value.is_empty()).chain(settings(variables, "AZURE_"));
    let builder = all.fold(builder, |b, (key, value)| b.with_config(key, value));
    let allow_http = builder.get_config_value(&AzureConfigKey::Client(ClientConfigKey::AllowHttp));
    let endpoint = origin(builder.get_config_value(&AzureConfigKey::Endpoint), allow_http, "AZURE_ENDPOINT")?;
    let store = builder.with_container_name(name).build();
    let store = store.map_err(|error| invalid!("cannot set up {url}: {}", root_cause(&error)))?;
    let credentials = "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or the identity's role";
    Ok((Box::new(store), Bucket { url, endpoint, credentials, renewal: Renewal::ByLibrary, hub: None }))
}
