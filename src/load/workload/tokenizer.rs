//! Counts tokens where the engine does not.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};

use crate::{
    dialect::Generation,
    http::client::{CallError, read_start, succeed},
    load::{
        dataset::CountTokens,
        sample::{Count, CountedBy, Ending, Sample},
    },
};

/// The largest in use are a third of this.
const MAX_FILE: usize = 128 << 20;

#[derive(Clone)]
pub struct Tokenizer {
    pub name: Arc<str>,
    inner: Arc<tokenizers::Tokenizer>,
}

impl Tokenizer {
    /// `name` is a `tokenizer.json`, a folder with one, or a model on Hugging Face.
    pub async fn load(name: &str) -> anyhow::Result<Self> {
        let path = match Path::new(name) {
            folder if folder.is_dir() => folder.join("tokenizer.json"),
            file if file.exists() || name.ends_with(".json") => file.into(),
            _ => download(name).await?,
        };
        let size = path
            .metadata()
            .with_context(|| format!("cannot read {}", path.display()))?
            .len();
        ensure!(
            size <= MAX_FILE as u64,
            "{} is larger than the limit of 128 MiB; is it a tokenizer.json?",
            path.display()
        );
        let json =
            std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let not_one = |error| {
            anyhow!(
                "{} is not a Hugging Face tokenizer.json: {error}",
                path.display()
            )
        };
        let mut inner =
            tokenizers::Tokenizer::from_bytes(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json))
                .map_err(not_one)?;
        // Either would make a count the file's setting and not the text's length.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(not_one)?;
        Ok(Self {
            name: name.into(),
            inner: Arc::new(inner),
        })
    }

    pub fn count(&self, text: &str) -> Option<u32> {
        self.encode(text, false)
    }

    /// Replaces a finished sample's estimates, away from the threads that are timing other replies.
    pub(in crate::load) async fn improve(&self, request: Generation, sample: &mut Sample) {
        let [input, output] =
            [sample.input, sample.output].map(|count| count.source == CountedBy::Estimate);
        if matches!(sample.ending, Ending::Failed(_)) || !(input || output) {
            return;
        }
        let (tokenizer, reply) = (self.clone(), sample.text.clone().filter(|_| output));
        let counts = tokio::task::spawn_blocking(move || {
            let earlier = request
                .history
                .iter()
                .flat_map(|(said, reply)| [said.as_str(), reply]);
            let prompt: Option<String> =
                input.then(|| earlier.chain([request.prompt.as_str()]).collect());
            // An engine puts its start token before a prompt, but not before its reply.
            [
                prompt.and_then(|prompt| tokenizer.encode(&prompt, true)),
                reply.and_then(|reply| tokenizer.count(&reply)),
            ]
        });
        for (count, tokens) in [&mut sample.input, &mut sample.output]
            .into_iter()
            .zip(counts.await.unwrap_or_default())
        {
            *count = tokens.map_or(*count, |tokens| Count {
                tokens,
                source: CountedBy::Tokenizer,
            });
        }
    }

    fn encode(&self, text: &str, with_special_tokens: bool) -> Option<u32> {
        self.inner
            .encode_fast(text, with_special_tokens)
            .ok()?
            .len()
            .try_into()
            .ok()
    }
}

impl CountTokens for Tokenizer {
    fn count(&self, text: &str) -> Option<u32> {
        Self::count(self, text)
    }
}

/// Fetches a model's `tokenizer.json` once, as `HF_ENDPOINT` and `HF_TOKEN` say.
async fn download(model: &str) -> anyhow::Result<PathBuf> {
    let is_name = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        model.split('/').count() <= 2 && model.split('/').all(is_name),
        "it is neither a file nor a model's name, like org/model"
    );
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache
        .context("there is no home folder to keep it in; give a file")?
        .join("usher/tokenizers");
    let path = folder.join(format!("{}.json", model.replace('/', "--")));
    if path.exists() {
        return Ok(path);
    }
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    // Unlike a call to a worker, this one follows redirects and the machine's proxy settings.
    let mut request = reqwest::Client::builder().build()?.get(format!(
        "{}/{model}/resolve/main/tokenizer.json",
        hub.trim_end_matches('/')
    ));
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.bearer_auth(token.trim());
    }
    let fetch = async {
        Ok::<_, CallError>(
            read_start(
                succeed(request.timeout(Duration::from_secs(300)).send().await?).await?,
                MAX_FILE,
            )
            .await?,
        )
    };
    let json = fetch.await.map_err(|why| {
        anyhow!("there is no such file, and Hugging Face did not give it ({why}); a gated model needs HF_TOKEN")
    })?;
    ensure!(
        json.trim_ascii_start().starts_with(b"{"),
        "what Hugging Face sent is not a tokenizer.json"
    );
    // Under another name first, so that an interrupted run leaves no half file.
    let partial = path.with_extension(format!("{}.part", std::process::id()));
    let saved = std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(&partial, json))
        .and_then(|()| std::fs::rename(&partial, &path));
    saved
        .with_context(|| format!("cannot write {}", path.display()))
        .map(|()| path)
}
