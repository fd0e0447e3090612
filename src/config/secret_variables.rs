//! Says which environment variables hold usher's own secrets, by where the config file uses them.
//! The programs that usher starts do not inherit those.

/// The keys whose values are always usher's own secrets.
const SECRET_KEYS: [&str; 5] = [
    "admin_token",
    "api_key",
    "join_token",
    "master_token",
    "secret",
];
/// Programs need these, even if one is also part of a secret, such as a database's URL.
const ALWAYS_INHERITED: [&str; 7] = [
    "HF_TOKEN", "HOME", "HOSTNAME", "LOGNAME", "PATH", "PWD", "USER",
];

/// Tells whether the variable `name` holds a secret, given that the value of a key has used it.
/// `path` has the names of the key's tables and then its own, and `value` is the whole value.
pub fn is_secret_variable(name: &str, path: &[String], value: &str) -> bool {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let is_secret = match path[..] {
        // These are for the group's own engine, which may read them from its environment.
        [_, "groups", "env", ..] | [_, "groups", "engine_key"] => false,
        // The path of a SQLite file is no secret.
        ["state"] => value.contains("://"),
        [.., key] => key == "engine_key" || SECRET_KEYS.contains(&key),
        [] => false,
    };
    is_secret && !ALWAYS_INHERITED.contains(&name)
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    fn secret_variables(file: &str) -> Vec<String> {
        let env = |name: &str, _| Some(name.to_ascii_lowercase().replace('_', "-"));
        let config = parse(file.as_bytes(), &env).unwrap();
        config.secret_variables.into_iter().collect()
    }

    #[test]
    fn only_the_variables_of_ushers_own_secrets_are_listed() {
        let file = "
            state = 'postgres://${USER}:${DB_PASSWORD}@db/usher'
            admin_token = '${ADMIN}'
            [[keys]]
            name = '${TEAM}'
            secret = 'sk-${APP}'
            [[endpoints]]
            name = 'chat'
            join_token = '${JOIN:-fallback}'
            [[endpoints.workers]]
            url = 'gpu1:8000'
            engine_key = '${BARE}'
            [[endpoints.fallbacks]]
            url = 'https://api.example.com/v1'
            model = 'big'
            engine_key = '${HOSTED}'
            [[endpoints.groups]]
            name = 'local'
            provider = 'process'
            max_workers = 1
            command = ['vllm', '${MODEL}']
            engine_key = '${VLLM_API_KEY}'
            env = { secret = '${FOR_THE_ENGINE}' }
        ";
        let expected = "ADMIN APP BARE DB_PASSWORD HOSTED JOIN";
        assert_eq!(secret_variables(file).join(" "), expected);

        let sqlite = "state = '${DATA}/usher.db'\n[[endpoints]]\nname = 'chat'";
        assert_eq!(secret_variables(sqlite), [""; 0]);
    }
}
