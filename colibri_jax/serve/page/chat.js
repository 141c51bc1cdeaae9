// The page starts here. Each of these modules attaches itself to its part of index.html.

import { start } from "./chats.js";
import { focusBox } from "./composer.js";
import "./easel.js";
import "./figures.js";
import "./map.js";
import "./purpose.js";
import "./settings.js";
import "./sidebar.js";
import { poll } from "./status.js";
import "./transcript.js";

start();
focusBox();
poll();
