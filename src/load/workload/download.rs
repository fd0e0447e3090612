//! Downloads a model's `tokenizer.json` from Hugging Face, and keeps it in the user's cache folder.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};

use crate::http::client::{CallError, read_limited, require_success};

/// Long enough for tens of megabytes on a slow link.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns the path of the cached `tokenizer.json` of `model`. If it is not cached yet, this
/// downloads it, using `HF_ENDPOINT` and `HF_TOKEN` if they are set.
///
/// The download stops at the first chunk that takes it past `max_bytes`. The cut-off file is cached
/// all the same, and the caller refuses it by its size.
///
/// The caller has already found that `model` names no local file. An error is printed after "cannot
/// use MODEL as the --tokenizer", which is what its "it" and "no such file" refer to.
pub async fn download_tokenizer(model: &str, max_bytes: usize) -> anyhow::Result<PathBuf> {
    ensure!(
        is_model_name(model),
        "it is neither a file nor a model's name, like org/model"
    );
    let folder = cache_folder()
        .context("there is no home folder to keep it in; give a file")?
        .join("usher/tokenizers");
    let path = folder.join(format!("{}.json", model.replace('/', "--")));
    if path.exists() {
        return Ok(path);
    }

    let request = build_request(model)?;
    let fetch = async {
        let response = require_success(request.send().await?).await?;
        Ok::<_, CallError>(read_limited(response, max_bytes).await?)
    };
    let json = fetch.await.map_err(|why| {
        anyhow!(
            "there is no such file, and Hugging Face did not give it ({why}); a gated model needs \
             HF_TOKEN"
        )
    })?;
    ensure!(
        json.trim_ascii_start().starts_with(b"{"),
        "what Hugging Face sent is not a tokenizer.json"
    );
    fs::create_dir_all(&folder)
        .and_then(|()| write_atomically(&path, &json))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// Returns whether `name` has the form `model` or `org/model`, and so is safe in a URL and a path.
fn is_model_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_valid_part =
        |part: &str| part.starts_with(char::is_alphanumeric) && part.chars().all(is_allowed);
    name.split('/').count() <= 2 && name.split('/').all(is_valid_part)
}

fn cache_folder() -> Option<PathBuf> {
    match env::var_os("XDG_CACHE_HOME") {
        Some(folder) => Some(folder.into()),
        None => Some(env::home_dir()?.join(".cache")),
    }
}

fn build_request(model: &str) -> reqwest::Result<reqwest::RequestBuilder> {
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let hub = hub.trim_end_matches('/');
    // Unlike the client for workers, this client follows redirects and the machine's proxy
    // settings.
    let client = reqwest::Client::builder().build()?;
    let mut request = client.get(format!("{hub}/{model}/resolve/main/tokenizer.json"));
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.bearer_auth(token.trim());
    }
    Ok(request.timeout(DOWNLOAD_TIMEOUT))
}

/// Writes under another name and then renames, so that an interrupted run leaves no partial file at
/// `path`.
fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    let partial = path.with_extension(format!("{}.part", std::process::id()));
    fs::write(&partial, contents)?;
    fs::rename(&partial, path)
}
