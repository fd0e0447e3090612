//! Turns the flags of `usher load` into its targets: the gateway or the engines that get the
//! requests, and the headers and other options of the requests to engines and workers.

use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, header::CONNECTION};
use serde_json::Value;

use super::args::{Args, Print, TargetArgs};
use crate::{
    load::target::{Destination, LoadTarget, RequestOptions},
    protocol::{base_url::BaseUrl, secret::Secret},
};

impl Args {
    /// Returns one target that is ready for requests, or with `--split-stages` one for each URL.
    pub(super) async fn prepare_targets(&self) -> anyhow::Result<Vec<LoadTarget>> {
        let destinations = self.destinations()?;
        let options = self.request_options()?;
        let mut targets = Vec::new();
        for destination in destinations {
            targets.push(LoadTarget::prepare(destination, options.clone()).await?);
        }
        Ok(targets)
    }

    fn destinations(&self) -> anyhow::Result<Vec<Destination>> {
        let target = &self.target;
        if let Some(url) = &target.gateway {
            return Ok(vec![target.gateway_destination(url)?]);
        }
        let urls_per_target = if self.timing.split_stages {
            1
        } else {
            target.urls.len()
        };
        let destinations = target
            .urls
            .chunks(urls_per_target)
            .map(|urls| Destination::Engines {
                urls: urls.into(),
                api_key: target.api_key.clone(),
                openai_key: secret_from_env("OPENAI_API_KEY"),
            });
        Ok(destinations.collect())
    }

    fn request_options(&self) -> anyhow::Result<RequestOptions> {
        let target = &self.target;
        let headers = target.header_map()?;
        let extra_body = self
            .sampling
            .extra_body
            .as_deref()
            .map(parse_extra_body)
            .transpose()?;
        Ok(RequestOptions {
            backend: target.backend,
            model: target.model.clone(),
            stream_text: target.stream_text,
            stream_url: target.stream_url.clone(),
            extra_body,
            headers,
            ticket_form: target.ticket_form,
            ticket_delay: target.ticket_delay,
            static_token: target.static_token.clone(),
            show_frames: self.output.print.contains(&Print::Frames),
        })
    }
}

impl TargetArgs {
    fn gateway_destination(&self, url: &BaseUrl) -> anyhow::Result<Destination> {
        let endpoint = self
            .endpoint
            .clone()
            .context("--gateway needs --endpoint, the name to ask it for")?;
        let api_key = self
            .api_key
            .clone()
            .or_else(|| secret_from_env("USHER_API_KEY"))
            .context("--gateway needs --api-key, or USHER_API_KEY")?;
        Ok(Destination::Gateway {
            url: url.clone(),
            endpoint,
            api_key,
        })
    }

    /// Returns the headers that `--header` and `--new-connections` add to every request to an
    /// engine or a worker.
    fn header_map(&self) -> anyhow::Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for header in &self.headers {
            let (name, mut value) =
                parse_header(header).context("--header must look like 'Name: value'")?;
            // The value may be a secret, which must stay out of debug output.
            value.set_sensitive(true);
            headers.append(name, value);
        }
        if self.new_connections {
            headers.append(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(headers)
    }
}

fn parse_header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':')?;
    let name = HeaderName::try_from(name.trim()).ok()?;
    let value = HeaderValue::try_from(value.trim()).ok()?;
    Some((name, value))
}

fn parse_extra_body(text: &str) -> anyhow::Result<Value> {
    let body: Value = serde_json::from_str(text).context("--extra-body is not valid JSON")?;
    ensure!(
        body.is_object(),
        "--extra-body must be a JSON object, like '{{\"min_p\": 0.1}}'"
    );
    Ok(body)
}

/// Returns the secret in an environment variable, or `None` if it is unset or not a valid secret.
fn secret_from_env(name: &str) -> Option<Secret> {
    std::env::var(name).ok()?.parse().ok()
}
