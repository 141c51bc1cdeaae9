// Calls to the server, with the key that the user typed, if it wants one.

export const $ = (id) => document.getElementById(id);

export async function call(path, options = {}) {
  const key = $("key").value.trim();
  const response = await fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  if (response.status === 401) $("key-field").hidden = false;
  throw new Error(response.status === 401 ? "Enter the server's API key." : (await response.json()).error.message);
}

// The JSON of each server-sent event.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
