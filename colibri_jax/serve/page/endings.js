// What to say under an answer that did not end well, and the ways on from there.

import { answer, askInNewChat, canLeaveOut, leaveOutAndAnswer } from "./answering.js";
import { button } from "./dom.js";
import { latestStatus } from "./status.js";

function theContext() {
  const tokens = latestStatus()?.context;
  return tokens ? `the context of ${tokens.toLocaleString("en")} tokens` : "the context";
}

const LARGER = "start the server again with a larger --context";

export function problemOf(chat, turn) {
  switch (turn.ending) {
    case "failed":
      return turn.note;
    case "too_long":
      if (canLeaveOut(chat)) return `This chat no longer fits ${theContext()}. Go on in one of the ways below, or ${LARGER}.`;
      if (turn.answer || turn.reasoning) return `There is no room for more in ${theContext()}. Ask for a shorter answer, or ${LARGER}.`;
      return `This message does not fit ${theContext()}. Shorten it${chat.settings.system ? " or the system prompt" : ""}, or ${LARGER}.`;
    case "context":
      return `The answer was cut off where it filled ${theContext()}. For longer ones, ${LARGER}.`;
    default:
      return "";
  }
}

const REMARKS = { stopped: "Stopped", unfinished: "Not finished", length: "Cut off at its limit of tokens" };

export function noteOf(turn) {
  return turn.ending === "failed" ? "" : [REMARKS[turn.ending], turn.note].filter(Boolean).join(" · ");
}

// The buttons for a chat's last turn, besides Retry.
export function waysOn(chat, turn) {
  const main = { className: "main" };
  const isContinued = Boolean(turn.answer || turn.reasoning);
  const isFull = turn.ending === "too_long" || turn.ending === "context";
  if (isFull && canLeaveOut(chat)) {
    return [
      button("Leave out the oldest turns", () => leaveOutAndAnswer(chat, { isContinued }), main),
      button("Ask in a new chat", () => askInNewChat(chat), main),
    ];
  }
  const hasRoom = !isFull || (turn.ending === "context" && chat.left_out < chat.turns.length - 1);
  const canContinue = isContinued && turn.ending !== "done" && hasRoom;
  return canContinue ? [button("Continue", () => answer(chat, { isContinued }), main)] : [];
}
